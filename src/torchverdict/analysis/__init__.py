"""The `analyze` command: has `lab` look into each finding, then finds and tests a workaround. Imports no torch."""
