"""Dynamo's graphs with their inputs, as programs that stand alone."""
