"""The figures that a report gives about a difference. None of them takes part in the verdict."""
