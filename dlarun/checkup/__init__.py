"""What `dlarun doctor` checks, and its self-test."""
