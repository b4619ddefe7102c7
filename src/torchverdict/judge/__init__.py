"""Decides whether rounding, or a choice that PyTorch leaves open, explains a difference. Compiles nothing."""
