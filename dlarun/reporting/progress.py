"""Shows that a long step is alive."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def step(label: str) -> Iterator[None]:
    """A line with a running clock on stderr, if that is a terminal."""
    with tqdm(desc=label, bar_format="{desc} [{elapsed}]", leave=False, disable=None) as line:
        done = threading.Event()

        def tick() -> None:
            while not done.wait(1):
                line.refresh()

        ticker = threading.Thread(target=tick, name="dlarun-progress", daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
