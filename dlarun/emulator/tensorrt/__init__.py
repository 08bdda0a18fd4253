"""The part of `tensorrt` that dlarun uses, posing as release 8.6, 10.3 or 11.4."""
