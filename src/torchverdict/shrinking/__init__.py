"""Shrinks a failing graph and its inputs, and writes them out as plain PyTorch. Runs inside the user's program."""
