"""The exception that users are meant to read, and those by which a check gives up."""

from torchverdict.reasons import Reason


class TorchVerdictError(Exception):
    """torchverdict could not do its job. The message says why and what to do; it is never a verdict."""


class CannotRepeat(BaseException):
    """The call does something that must happen only once. Not an Exception, so that user code cannot swallow it."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class NoReference(Exception):
    """The tape cannot be replayed."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class OutsideEffect(CannotRepeat):
    """The call writes, sends or starts something. Its graphs can still be judged one by one."""


class NoRoom(CannotRepeat):
    """A GPU has too little memory for a check beside the call. It may have enough after the call's backward pass."""


class NotNow(CannotRepeat):
    """This call cannot be checked but a later one may be, so this one counts as left out."""
