"""Hooks a program's compiled calls, picks those to check, and collects the findings in a report."""
