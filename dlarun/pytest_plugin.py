"""The pytest front: `pytest --benchmark-only`."""
