"""Finds what explains a difference between two tensors, and what does not. Compiles nothing."""
