"""Work that runs in order, behind the caller's back."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Timeline:
    def __init__(self) -> None:
        self.queued = 0
        self.finished = 0
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._progress = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="dlarun-emulator", daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], object]) -> None:
        with self._progress:
            self._jobs.put(job)
            self.queued += 1

    def wait(self, count: int) -> None:
        """Block until the first `count` jobs are done."""
        with self._progress:
            self._progress.wait_for(lambda: self.finished >= count)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            with self._progress:
                self.finished += 1
                self._progress.notify_all()
