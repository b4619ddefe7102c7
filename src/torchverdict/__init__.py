"""Tells whether a torch.compile mismatch is harmless or a bug. Importing this package does not import torch."""

from torchverdict.api import analyze, assert_compiles_correctly, assert_equivalent, check, compare, minify, watch
from torchverdict.errors import TorchVerdictError
from torchverdict.reporters.shown import Report
from torchverdict.verdict import Verdict

__all__ = [
    "Report",
    "TorchVerdictError",
    "Verdict",
    "analyze",
    "assert_compiles_correctly",
    "assert_equivalent",
    "check",
    "compare",
    "minify",
    "watch",
]
