"""An eager run written down as a list of operators, so that it can be replayed without the user's Python."""
