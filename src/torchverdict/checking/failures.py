"""What it means when eager mode, the compiled code, or both raise."""

from __future__ import annotations

import errno

import torch

from torchverdict.checking.outcome import Outcome
from torchverdict.compat import dynamo
from torchverdict.errors import TorchVerdictError
from torchverdict.results import Difference, Sign, Verdict
from torchverdict.user_code import describe_error


def reject_broken_setup(error: BaseException) -> None:
    """Failures of the machine say nothing about the compiler."""
    if dynamo.is_missing_compiler(error):
        raise TorchVerdictError(
            "torch.compile found no working C++ compiler. Install g++ or clang++, or name one in the CXX variable."
        ) from error
    cause = dynamo.underlying_error(error)
    if getattr(cause, "errno", None) == errno.ENOSPC or "No space left on device" in str(cause):
        raise TorchVerdictError("torch.compile ran out of disk space. Free some, and run again.") from error


def is_out_of_memory(error: BaseException) -> bool:
    cause = dynamo.underlying_error(error)
    return isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause)


def judge_errors(what: str, eager: Exception | None, compiled: Exception | None) -> Outcome:
    """At least one side raised."""
    for error in filter(None, (eager, compiled)):
        if is_out_of_memory(error):
            return Outcome.plain(what, Verdict.INCONCLUSIVE, "ran out of memory", "Try a smaller batch.")
    if compiled is None:
        assert eager is not None
        if isinstance(eager, NotImplementedError):
            reason = f"has nothing to be compared with: eager mode raises {describe_error(eager)}"
            return Outcome.plain(what, Verdict.INCONCLUSIVE, reason, "Try a dtype that eager mode supports.")
        return Outcome.plain(what, Verdict.BUG, f"succeeds where eager mode raises {describe_error(eager)}")
    described = describe_error(dynamo.underlying_error(compiled))
    if eager is None:
        if dynamo.is_refusal(compiled):
            advice = "The compiler declined this code. Drop fullgraph=True, or rewrite the line that it names."
            return Outcome.plain(what, Verdict.INCONCLUSIVE, f"was not compiled: {described}", advice)
        return _raises(what, described.rstrip("."), "does not")
    # Tracing meets an invalid program first, and reports it with errors of its own.
    if isinstance(compiled, type(eager) | RuntimeError):
        return Outcome()
    return _raises(what, described, f"raises {describe_error(eager)}")


def _raises(what: str, error: str, eager_mode: str) -> Outcome:
    reason = f"raises {error}, where eager mode {eager_mode}"
    return Outcome(differences=[Difference(what, Verdict.BUG, reason, sign=Sign.ERROR)])
