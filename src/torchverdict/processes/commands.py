"""Works out what kind of program follows `torchverdict run`, and reads its settings and rank from the environment."""

import os
import re
import shutil
import warnings
import zipfile
from collections.abc import Mapping

from torchverdict.errors import TorchVerdictError

_STEERING = re.compile(r"(ACCELERATE|ATEN|CUBLAS|FSDP|MKL|OMP|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR)_|PYTHONHASHSEED")
_PRIVATE = re.compile("AUTH|CREDENTIAL|KEY|PASS|SECRET|TOKEN|DIR|FILE|HOST|PATH|URL|ADDR|_IP")
_SHELL_LINE = re.compile(rb"#!\s*(\S*(/|env\s+)[a-z]{0,3}sh\b.*)")


def other_than_python(command: list[str]) -> list[str] | None:
    """Return the command line to execute, or None if `command` is what would follow `python`.

    Raises TorchVerdictError if it is neither.
    """
    first = command[0]
    if first == "-m":
        return None
    if shell := _shell_for(first):
        return [*shell, *command]
    try:
        reject_unrunnable(first)
    except TorchVerdictError:
        if first.endswith(".py") or not (found := shutil.which(first) or shutil.which(os.path.abspath(first))):
            raise
        return command if shutil.which(first) else [found, *command[1:]]
    return None


def _shell_for(script: str) -> list[str] | None:
    if script.endswith(".py") or not (os.path.isfile(script) and os.access(script, os.R_OK)):
        return None
    with open(script, "rb") as file:
        named = _SHELL_LINE.match(file.readline(256))
    if named:
        return os.fsdecode(named[1]).split()
    return [shutil.which("bash") or "sh"] if script.endswith(".sh") else None


def reject_unrunnable(script: str) -> None:
    """Raise TorchVerdictError unless Python can run the script."""
    if os.path.isdir(script):
        if not os.path.exists(os.path.join(script, "__main__.py")):
            raise TorchVerdictError(f"{script} is a folder with no __main__.py. Name a Python script.")
    elif not os.path.exists(script):
        or_command = "" if script.endswith(".py") else ", or a command of that name"
        raise TorchVerdictError(f"Cannot find the script {script}{or_command}.")
    elif os.path.isfile(script) and not zipfile.is_zipfile(script):
        try:
            with open(script, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(file.read(), script, "exec", dont_inherit=True)
        except OSError as error:
            raise TorchVerdictError(f"Cannot read {script}: {error.strerror}.") from error
        except (SyntaxError, ValueError) as error:
            line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
            raise TorchVerdictError(f"{script}{line} has a syntax error: {getattr(error, 'msg', error)}.") from error


def steering_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that can affect torch's behaviour and are safe to record.

    A run directory may be sent to others, so it gets only variables of known kinds, and none that may be a secret.
    """
    return {name: value for name, value in variables.items() if _STEERING.match(name) and not _PRIVATE.search(name)}


def rank_in(variables: Mapping[str, str]) -> tuple[int, int] | None:
    """Return the rank and the world size, or None unless a launcher has started several ranks."""
    number, size = variables.get("RANK", ""), variables.get("WORLD_SIZE", "")
    return (int(number), int(size)) if number.isdecimal() and size.isdecimal() and int(size) > 1 else None
