"""Replays a tape in float64."""
