"""What it means when eager mode, the compiled code, or both raise."""

import errno

import torch

from torchverdict.checking.outcome import Outcome
from torchverdict.compat.capture import dynamo
from torchverdict.compat.compiler.taps import CannotRun
from torchverdict.compat.runtime import tensors
from torchverdict.errors import TorchVerdictError
from torchverdict.reasons import Advice, Doubt, Fault, Free, Refusal, Same, error_outline
from torchverdict.user_code import describe_error, is_own_error


def reject_broken_setup(error: BaseException | None) -> None:
    """Raise TorchVerdictError if the error comes from the machine's setup, which says nothing about the compiler."""
    if error is None:
        return
    if dynamo.is_missing_compiler(error):
        raise TorchVerdictError(
            "torch.compile found no working C++ compiler. Install g++ or clang++, or name one in the CXX variable."
        ) from error
    if dynamo.cannot_use_triton(error):
        detail = describe_error(dynamo.underlying_error(error))
        raise TorchVerdictError(f"torch.compile cannot build kernels for this GPU. {detail}") from error
    cause = dynamo.underlying_error(error)
    if getattr(cause, "errno", None) == errno.ENOSPC or "No space left on device" in str(cause):
        raise TorchVerdictError("torch.compile ran out of disk space. Free some, and run again.") from error


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def judge_errors(what: str, eager: Exception | None, compiled: Exception | None, may_trace: bool = True) -> Outcome:
    """Judge a phase in which at least one side raised. With `may_trace`, the compiled error may be the tracer's."""
    errors = [dynamo.underlying_error(each) for each in (eager, compiled) if each is not None]
    expected, actual = describe_error(errors[0]), describe_error(errors[-1])
    if any(map(is_out_of_memory, errors)):
        return Outcome.of(what, Doubt.OUT_OF_MEMORY(), Advice.SMALLER_BATCH())
    is_alike = len(errors) == 2 and error_outline(expected) == error_outline(actual)
    if not is_alike and (own := next(filter(is_own, errors), None)):
        return Outcome.of(what, Refusal.FAILED(error=describe_error(own)))
    if compiled is None:
        if isinstance(eager, NotImplementedError):
            return Outcome.of(what, Doubt.NOT_IN_EAGER(eager=expected), Advice.OTHER_DTYPE())
        return Outcome.of(what, Fault.SUCCEEDS(eager=expected))
    if eager is None:
        if dynamo.is_refusal(compiled):
            return Outcome.of(what, Doubt.DECLINED(error=actual), Advice.ALLOW_BREAKS())
        return Outcome.of(what, Fault.RAISES(error=actual.rstrip(".")))
    facts = {"error": actual.rstrip("."), "eager": expected}
    is_caught_alike = isinstance(compiled, type(eager))
    if is_alike and is_caught_alike:
        return Outcome.of(what, Same.ERROR())
    if dynamo.is_refusal(compiled):
        return Outcome.of(what, Doubt.DECLINED(error=actual), Advice.ALLOW_BREAKS())
    # Tracing meets an invalid program first, and reports it with an exception of its own.
    if may_trace and (dynamo.is_from_tracing(compiled) or is_alike):
        return Outcome.of(what, Free.OTHER_ERROR(**facts | {"error": describe_error(compiled).rstrip(".")}))
    if not is_caught_alike:
        return Outcome.of(what, Fault.RAISES_ANOTHER(**facts))
    may_be_reworded = may_trace and not dynamo.is_crash(compiled)
    return Outcome.of(what, Free.OTHER_ERROR(**facts) if may_be_reworded else Doubt.OTHER_ERROR(**facts))


def is_own(error: BaseException) -> bool:
    """Tell whether an error is torchverdict's own failure, which says nothing about either side."""
    return isinstance(error, CannotRun) or is_own_error(error) or tensors.is_about_lazy_copy(error)
