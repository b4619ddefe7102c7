"""Checks one compiled call against eager twins that start from the same state."""
