"""The runs of one call, forward and backward: the real one and its twins."""
