"""The one exception type that users are meant to read."""


class TorchVerdictError(Exception):
    """torchverdict could not do its job. The message says why and what to do; it is never a verdict."""
