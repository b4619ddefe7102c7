"""Judges a tape stretch by stretch, from the compiled code's own intermediate values."""
