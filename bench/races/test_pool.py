"""A Pool against the same devices running flat out, each in its own thread, with nothing to coordinate."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import dlarun
from dlarun.model.inputs import random_inputs
from dlarun.model.nets import stack

BLOCK_S = 0.5
ROUNDS = 10


def frames(feeds):
    deadline = time.perf_counter() + BLOCK_S
    while time.perf_counter() < deadline:
        yield feeds


def rate(outputs):
    start = time.perf_counter()
    return sum(1 for _ in outputs) / (time.perf_counter() - start)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("size", [224, 640])
def test_pool(figures, tmp_path, size, copy):
    onnx.save(stack(size), tmp_path / "stack.onnx")
    bundle = dlarun.build(tmp_path / "stack.onnx", backends=["hybrid", "gpu"])
    (feeds,) = random_inputs(bundle.inputs, 1)
    with dlarun.Pool(bundle, ["gpu", "dla0", "dla1"], copy=copy) as pool, ThreadPoolExecutor(3) as threads:
        for runner in pool.runners.values():
            runner.warm()
        rates = []
        for _ in range(ROUNDS):
            together = threads.map(
                lambda runner: rate(map(runner.infer, frames(feeds))), pool.runners.values()
            )
            rates.append((sum(together), rate(pool.map(frames(feeds)))))
        emulated = [device for device, runner in pool.runners.items() if runner.info["emulated"]]
    share = statistics.median(pooled / together for together, pooled in rates)
    together_fps, pool_fps = map(statistics.median, zip(*rates, strict=True))
    figures(
        f"Stack {size}, copy={copy}",
        emulated=" ".join(emulated),
        together_fps=together_fps,
        pool_fps=pool_fps,
        share=share,
    )
    assert share >= 0.9
