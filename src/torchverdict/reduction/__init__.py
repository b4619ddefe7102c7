"""`minify`: reduces a bug to a small repro."""
