"""Strict stand-ins for the libraries that a machine lacks."""
