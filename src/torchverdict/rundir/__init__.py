"""The run directory, which is all that passes from one command to the next."""
