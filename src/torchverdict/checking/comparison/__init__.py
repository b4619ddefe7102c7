"""What a caller can observe after a run, and where two runs differ in it."""
