"""Right and wrong implementations of the parts of a transformer, for compare_pairs.py."""
