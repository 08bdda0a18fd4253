"""Readers and writers of NVIDIA's files."""
