"""Reduces a failing graph and its inputs, inside a rerun of the user's program, and writes it as plain PyTorch."""
