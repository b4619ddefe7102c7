"""Watches compiled calls, runs an eager twin of each from the same state, and hands the differences to the judge."""
