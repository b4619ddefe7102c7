"""The folder that `run` puts on PYTHONPATH, so that each Python process of the job joins it."""
