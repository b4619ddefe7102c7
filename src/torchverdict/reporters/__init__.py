"""Shows a report to a person. Imports no torch and runs none of the user's code."""
