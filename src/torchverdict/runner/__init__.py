"""Runs the user's program in a child process, so that a verdict survives whatever happens to it."""
