"""What is under test, and the ways in which it can be built. Plain data, which imports no torch."""
