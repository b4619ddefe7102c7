"""Experiments on one call, made inside the user's program, where its models and custom operators exist."""
