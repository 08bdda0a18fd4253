"""The public functions. Each composes the parts and returns data."""
