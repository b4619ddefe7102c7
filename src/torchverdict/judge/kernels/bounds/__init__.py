"""Bounds on the result of one operator, from bounds on its inputs."""
