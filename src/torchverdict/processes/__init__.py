"""Runs the user's program, and work that may crash, in other processes, so that a verdict survives them."""
