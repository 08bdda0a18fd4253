"""Times rivals in shuffled short blocks, so that drift hits all of them alike."""

import random
import statistics
from time import perf_counter_ns


def race(rivals, seconds=0.5, rounds=10):
    """Median seconds per call of each of `rivals`, a dict of callables; `seconds` is the time for each."""
    block_ns = seconds / rounds * 1e9
    samples = {name: [] for name in rivals}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(rivals), len(rivals)):
            call, kept = rivals[name], samples[name]
            call()
            deadline = perf_counter_ns() + block_ns
            end = 0
            while end < deadline:
                start = perf_counter_ns()
                call()
                end = perf_counter_ns()
                kept.append(end - start)
    return {name: statistics.median(kept) / 1e9 for name, kept in samples.items()}
