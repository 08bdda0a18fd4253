"""Each backend of each model in loadables/, or of --dla-model: built, validated, then timed."""

from dlarun.pytest_suite import test_dla

__all__ = ["test_dla"]
