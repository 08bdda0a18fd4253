"""Memory after 100,000 inferences and after 1,000 opens and closes, in a fresh process for each backend."""

import gc
import os
import threading

import numpy as np
import onnx
import pytest

import dlarun
from dlarun.board.libraries import libraries
from dlarun.measure.worker import call_in_worker
from dlarun.model import nets
from dlarun.ports import BACKENDS

INFERENCES, OPENS = 100_000, 1_000
FLAT_MIB = 4


def _resident_mib():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def _growth(step, count):
    """Over `count` steps, after a tenth as many have filled the allocators' pools."""
    for _ in range(count // 10):
        step()
    before = _resident_mib(), threading.active_count(), len(os.listdir("/proc/self/fd"))
    for _ in range(count):
        step()
    assert before[1:] == (threading.active_count(), len(os.listdir("/proc/self/fd")))
    return _resident_mib() - before[0]


def soak(bundle, backend):
    feeds = {"input": np.ones((1, 3, 16, 16), np.float32)}

    def reopen():
        with dlarun.open(bundle, backend) as other:
            other.infer(feeds)

    with dlarun.open(bundle, backend) as runner:  # it also keeps CUDA's context, which is slow to remake
        growth = _growth(lambda: runner.infer(feeds), INFERENCES), _growth(reopen, OPENS)
    assert not libraries().emulator.live()
    return growth


@pytest.mark.parametrize("backend", BACKENDS)
def test_growth_mib(backend, tmp_path, figures):
    onnx.save(nets.stack(16), tmp_path / "model.onnx")
    bundle = dlarun.build(tmp_path / "model.onnx", backends=[backend])
    inferences, opens = call_in_worker(soak, os.fspath(bundle), backend, timeout_s=900)
    figures(backend, emulated=libraries().emulated(backend), inferences=inferences, opens=opens)
    assert inferences < FLAT_MIB
    if backend == "gpu" and opens >= FLAT_MIB and libraries().tensorrt("gpu").__name__ == "tensorrt_rtx":
        pytest.xfail("TensorRT-RTX 1.4 keeps host memory for each execution context, with or without dlarun")
    assert opens < FLAT_MIB
