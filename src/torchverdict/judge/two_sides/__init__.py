"""Judges a candidate that is another implementation, from its own tape and the reference's."""
