"""From the start of a process to its first result, phase by phase, and what each lever saves."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter_ns

import numpy as np

from dlarun.board.libraries import libraries
from dlarun.errors import Unavailable
from dlarun.measure.cold_session import ColdSession
from dlarun.measure.contestant import Contestant, Entry, Round
from dlarun.measure.page_cache import evict
from dlarun.measure.settings import Settings
from dlarun.measure.timing import Block
from dlarun.measure.trial import Trial
from dlarun.reporting.results import Row

CACHED, EVICTED = "cached", "evicted"
# Each lever is on by default. The value says whether a Jetson has it: its TensorRT has no runtime cache.
LEVERS = {"prefetch": True, "lazy_loading": True, "runtime_cache": False, "tactic_sources": True}


def _lever(variant: str) -> str | None:
    return variant.removeprefix("without ") if variant.startswith("without ") else None


class ColdStart(Trial):
    study = "cold-start"

    @classmethod
    def lineup(cls, settings: Settings) -> list[Entry]:
        entries = []
        for backend in settings.lineup:
            entries += [Entry(backend, (CACHED,)), Entry(backend, (EVICTED,))]
            for lever in LEVERS:
                options = {} if lever == "tactic_sources" else {lever: False}
                entries.append(Entry(backend, (f"without {lever}",), options))
        return entries

    def admit(self, contestant: Contestant) -> None:
        lever, backend = _lever(contestant.variants[0]), contestant.backend
        if contestant.variants == (CACHED,):  # as on a user's second run, caches on disk are full
            contestant.open()
            contestant.close()
        elif lever and backend == "standalone":
            raise Unavailable("standalone starts no CUDA and no TensorRT, which is its own lever.")
        elif lever in ("runtime_cache", "tactic_sources") and backend == "hybrid":
            raise Unavailable("hybrid does not use the TensorRT runtime.")
        elif lever == "runtime_cache":
            tensorrt = libraries(self.settings.emulate).tensorrt("gpu" if backend == "gpu" else "dla")
            if tensorrt.__name__ != "tensorrt_rtx":
                raise Unavailable("Only TensorRT-RTX has a runtime cache.")
        elif lever == "tactic_sources":
            tensorrt = libraries(self.settings.emulate).tensorrt("gpu" if backend == "gpu" else "dla")
            if not tensorrt.__version__.startswith("8."):
                raise Unavailable("Only TensorRT 8 loads cuDNN and cuBLAS for its tactic sources.")
            bundle = self.subject.rebuild(backends=[backend], tactic_sources="default")
            contestant.subject = dataclasses.replace(self.subject, bundle=bundle)

    def run_round(self, order: list[Contestant]) -> None:
        for contestant in order:
            with contestant.attempt():
                self.measure(contestant)

    def measure(self, contestant: Contestant) -> None:
        (variant,) = contestant.variants
        artifact = contestant.subject.bundle.artifact(contestant.backend)
        if variant == EVICTED:
            evict(artifact)
        spawned_ns = perf_counter_ns()
        contestant.host(ColdSession, spawned_ns)
        feeds = contestant.subject.cases.inputs[0]
        outputs, cost = contestant.call("first_result", feeds)
        if variant == CACHED:
            with suppress(Unavailable):
                cost["second_model_us"] = contestant.call("second_model_ns", feeds, busy_s=60) / 1e3
        contestant.check([outputs])
        contestant.release()
        block = Block(np.array([0]), np.array([cost.pop("total_ns")]), cost.pop("cpu_ns"))
        phases_us = {name: ns / 1e3 for name, ns in cost.pop("phases_ns").items()}
        contestant.rounds[variant].append(Round(block, stages_us=phases_us, metrics=cost))

    def describe(self, contestant: Contestant, row: Row, rounds: Sequence[Round]) -> None:
        lever = _lever(row["variant"])
        row["throughput_fps"] = None
        row["metrics"] |= {"lever": lever, "on_jetson": LEVERS.get(lever or "", True)}
        for name in ("peak_mib", "python_mib", "second_model_us"):
            values = [one.metrics[name] for one in rounds if one.metrics.get(name) is not None]
            row["metrics"][name] = float(np.median(values)) if values else None
