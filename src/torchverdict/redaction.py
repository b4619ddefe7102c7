"""Finds tokens and passwords in commands and in text, so that they reach no file of a run directory.

A value is a secret if the option or variable that holds it is named like one, if it stands in the credentials of a
URL, or if it has the shape of a well-known service's token. Once known, it is taken out wherever else it appears.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MARK = "<secret>"
# In a recorded command a secret is written as a shell variable, which the user can set for a rerun.
VARIABLE = "TORCHVERDICT_SECRET_"
PLACEHOLDER = re.compile(rf"\$\{{({VARIABLE}\d+)\}}")

_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credentials?|(api|access|secret|private|license|auth)_?(key|token))$"
    r"|(^|_)(token|auth|authorization|bearer|cookie|pass|pwd|pw|pat|sas|sig|signature|webhook(_url)?|dsn)$"
)
# The special tokens of language models are not secrets.
_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|start|end|special|image|max|min|num|per)_token$")
_PLAIN_WORD = re.compile(r"[a-z_./-]*\d{0,2}")
_NO_VALUE = ("", "true", "false", "none", "null")

_OPTION = re.compile(r"--?([A-Za-z][\w.-]*)")
_WHOLE_ASSIGNMENT = re.compile(r"[-+]*([\w.-]+)=(.+)", re.S)
# Assignments inside one argument, which may be JSON, a header or a shell command. Lookaheads let matches nest.
_VALUE = r"""(?:Bearer |Basic |token )?(?:"([^"]+)"|'([^']+)'|([^\s"',;&}]+))"""
_IN_A_WORD = (
    re.compile(rf"""(?<![\w.-])([\w.-]+)(?=["']?\s*[=:]\s*{_VALUE})"""),
    re.compile(rf"(?<!\S)--([\w.-]+)(?=\s+(?!--){_VALUE})"),
)
_QUOTED_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)["']?\]?\s*[=:]\s*(["'])([^\s"']{8,})\2""")
_URL_PARAMETER = re.compile(r"""[?&]([\w.-]+)=([^\s"'&#<>]+)""")
_BY_SHAPE = re.compile(
    r"""://[^\s/:@"']*:(?!\d+/)([^\s/"']+(?=@)|[^\s"'@]+)@"""
    r"""|(?:https?|wss?)://([^\s/:@"']+)@"""
    r"""|(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"""
    r"|\bBearer ([\w.~+/=-]{12,})"
    r"|\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_|AIza)(?=[\w-]*[A-Z\d])[\w-]{20,}"
    r"|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
)
# A shorter value is too much like ordinary text to be taken out anywhere but where it was given.
_SHORTEST = 6
# A message that was cut short may hold only the start of a secret.
_PREFIX_LENGTH = 12
# The fields of a report that name files or choose among fixed values, where a password like "admin" is a coincidence.
_STRUCTURAL = frozenset(
    "file cwd case inputs command launcher launched_with verdict local_verdict phase kind sign effect stage".split()  # noqa: SIM905
)

_learned: set[str] = set()


def learn(values: Iterable[str]) -> None:
    """Add secrets that this process cannot find in its own command line or environment."""
    _learned.update(values)


def with_placeholders(words: list[str], secrets: dict[str, str]) -> list[str]:
    """Return a command with a variable in place of each secret, and add those variables to `secrets`."""

    def placeholder(value: str) -> str:
        name = next((name for name, each in secrets.items() if each == value), f"{VARIABLE}{len(secrets) + 1}")
        secrets[name] = value
        return f"${{{name}}}"

    known = _known() | _long_values(words)
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        spans = [*_spans_in_word(before, word), *_spans_of(known, word)]
        hidden.append(_replaced(word, spans, placeholder))
    return hidden


def redacted(text: str) -> str:
    """Return prose or source code with a mark in place of each secret."""
    return _redacted(text, _known())


def redacted_data(data: Any) -> Any:
    """Return JSON data with its prose and source code redacted."""
    known = _known()

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            kept = _STRUCTURAL | {"code"} if "facts" in value else _STRUCTURAL
            return {key: item if key in kept else visit(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(visit, value))
        return _redacted(value, known) if isinstance(value, str) else value

    return visit(data)


def _known() -> frozenset[str]:
    return _known_in(tuple(os.environ.items()), (*sys.orig_argv, "", *map(str, sys.argv))) | _learned


@functools.lru_cache(maxsize=1)
def _known_in(variables: tuple[tuple[str, str], ...], words: tuple[str, ...]) -> frozenset[str]:
    found = _long_values(list(words))
    for name, value in variables:
        if name.startswith(VARIABLE) or (_is_secret(name, value) and not os.path.isabs(value)):
            found.add(value)
        found.update(value[start:end] for start, end in _spans_by_shape(value))
    return frozenset(each for each in found if len(each) >= _SHORTEST)


def _long_values(words: list[str]) -> set[str]:
    pairs = zip(["", *words], words, strict=False)
    values = (word[start:end] for before, word in pairs for start, end in _spans_in_word(before, word))
    return {each for each in values if len(each) >= _SHORTEST}


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]+", "_", name).lower()
    if value.lower() in _NO_VALUE or PLACEHOLDER.fullmatch(value):
        return False
    if _SECRET_NAME.search(words):
        return not _VOCABULARY.search(words)
    # Most keys in machine learning name a column or a metric.
    return words.rpartition("_")[2] == "key" and not _PLAIN_WORD.fullmatch(value)


def _spans_in_word(before: str, word: str) -> Iterator[tuple[int, int]]:
    option, assignment = _OPTION.fullmatch(before), _WHOLE_ASSIGNMENT.fullmatch(word)
    if option and not word.startswith("--") and _is_secret(option[1], word):
        yield 0, len(word)
    if assignment and _is_secret(assignment[1], assignment[2]):
        yield assignment.span(2)
    for pattern in _IN_A_WORD:
        for found in pattern.finditer(word):
            if _is_secret(found[1], found[found.lastindex or 0]):
                yield found.span(found.lastindex or 0)
    yield from _spans_by_shape(word)


def _spans_by_shape(text: str) -> Iterator[tuple[int, int]]:
    for found in _BY_SHAPE.finditer(text):
        # Braces are a placeholder, or part of an f-string.
        if not re.search(r"\{.*\}", found[found.lastindex or 0]):
            yield found.span(found.lastindex or 0)
    for found in _URL_PARAMETER.finditer(text):
        if _is_secret(found[1], found[2]) and "{" not in found[2]:
            yield found.span(2)


def _spans_of(known: Iterable[str], text: str) -> Iterator[tuple[int, int]]:
    for value in known:
        start = text.find(value[:_PREFIX_LENGTH])
        while start >= 0:
            end = start + len(os.path.commonprefix([value, text[start : start + len(value)]]))  # noqa: RUF071
            yield start, end
            start = text.find(value[:_PREFIX_LENGTH], end)


@functools.lru_cache(maxsize=1024)
def _redacted(text: str, known: frozenset[str]) -> str:
    assigned = (each.span(3) for each in _QUOTED_ASSIGNMENT.finditer(text) if _is_secret(each[1], each[3]))
    return _replaced(text, [*_spans_by_shape(text), *assigned, *_spans_of(known, text)], lambda _: MARK)


def _replaced(text: str, spans: list[tuple[int, int]], substitute: Callable[[str], str]) -> str:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    pieces, position = list[str](), 0
    for start, end in merged:
        pieces += text[position:start], substitute(text[start:end])
        position = end
    return "".join([*pieces, text[position:]])
