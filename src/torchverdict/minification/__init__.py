"""The `minify` command, the reducer, and the reduction of Python source. Imports no torch."""
