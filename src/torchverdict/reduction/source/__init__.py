"""Reduces the program's own source, for bugs that no graph holds. Imports no torch."""
