"""Removes private details from a report that is to be published, and warns of those that remain."""

import os
import re
import socket

from torchverdict.results import Repro

_NAME = r"""[^\s/\\'"`,:;()<>\[\]]+"""
_PATH = re.compile(rf"(?:(?<![\w.)\]>/*])|(?<=file://))(?:~[\w-]*|/(?!(?:dev|proc|sys|usr)/){_NAME})(?:/{_NAME})+/?")
_WINDOWS_PATH = re.compile(rf"\b[A-Za-z]:(?:\\+{_NAME})+")
_HOME = re.compile(r"(?:/(?:home|Users)/|[A-Za-z]:\\+Users\\+)[^/\\]+/?$")
_INDUCTOR_CACHE = re.compile(r"torchinductor_[\w.@-]+")
_URL_HOST = re.compile(r"""(?<=://)(?!localhost\b|127\.0\.0\.1\b|[\w.-]*(?:pytorch|github)\.\w+/)[^\s/'"`]+""")
_COMMENT_OR_STRING = re.compile(r"""#[^\n]*|('{3}|"{3}|'|")(?:\\.|[^\\])*?\1""", re.DOTALL)
_WRITTEN_VALUES = re.compile(r"\btorch\.(?:tensor|full)\(")


class Scrubber:
    """Cuts paths down to the part below the run's folder, or to the file's name, and takes host names out."""

    def __init__(self, cwd: str) -> None:
        # These two folders are replaced first, because they may contain spaces, at which the path patterns stop.
        folders = {os.path.expanduser("~"): "~", cwd: "."}
        self._folders = {
            re.compile(rf"(?<![\w.~-]){re.escape(folder)}(?![\w-])"): short
            for folder, short in sorted(folders.items(), key=lambda item: -len(item[0]))
            if len(folder) > 1
        }
        host = socket.gethostname().partition(".")[0] or "localhost"
        self._host = re.compile(
            rf"(?<![\w.-]){re.escape(host)}(?:\.[\w-]+){{2,}}|(?<![\w.-]){re.escape(host)}(?![\w-]|\.\w)"
        )

    def text(self, text: str) -> str:
        for folder, short in self._folders.items():
            text = folder.sub(short, text)
        text = _URL_HOST.sub("HOST", text)
        text = _WINDOWS_PATH.sub(_shortened, _PATH.sub(_shortened, text))
        return self._host.sub("HOST", _INDUCTOR_CACHE.sub("torchinductor", text))

    def python(self, code: str) -> str:
        """Scrub only comments and strings. In other code, a slash divides and the host's name may be a variable."""
        return _COMMENT_OR_STRING.sub(lambda found: self.text(found[0]), code)


def _shortened(path: re.Match[str]) -> str:
    return "~" if _HOME.search(path[0]) else ".../" + re.split(r"[/\\]", path[0].rstrip("/"))[-1]


def what_a_repro_reveals(repro: Repro, text: str | None) -> list[str]:
    warnings = []
    if repro.data:
        warnings.append("The repro loads your real weights or data from a file beside it.")
    if text and _WRITTEN_VALUES.search(text):
        warnings.append("The numbers written out in the repro may be your real weights or data, or rounded from them.")
    if repro.ops is None:
        warnings.append("The repro is cut down from your own source, with its names, its constants and its arguments.")
    return warnings
