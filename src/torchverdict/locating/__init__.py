"""Finds the kernel, graph pass or decomposition that is wrong, from what the check has seen and with no search."""
