"""Finds the faulty kernel, graph pass or decomposition, from what the check has seen and with no search."""
