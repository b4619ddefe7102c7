"""The ways to compile code ahead of time, which do not pass through a call of `torch.compile`'s result."""
