"""Repeats a call, or parts of its graphs, in other ways. `diagnosis` and `reduction` ask the questions."""
