"""Workers, interleaving, statistics and the studies."""
