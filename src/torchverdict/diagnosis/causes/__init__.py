"""Finds the place and the cause by experiment, inside a rerun of the user's program."""
