"""Finds each tensor's INT8 range from typical inputs, in one pass and in constant memory."""

import math
from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from dlarun.errors import UsageError
from dlarun.model.dataflow import Dataflow, name_of
from dlarun.model.inputs import Feeds
from dlarun.model.reference import Reference
from dlarun.ports import Array

# A float's leading bits are its bin: 16 bins an octave from 2**-32 to 2**32, so no range is needed first.
_SHIFT, _FIRST_BIN, _BINS = 19, (127 - 32) * 16, 64 * 16
_UPPER_EDGES = ((np.arange(_BINS, dtype=np.uint32) + _FIRST_BIN + 1) << _SHIFT).view(np.float32).astype(float)
_CENTRES = _UPPER_EDGES * 2 ** (-1 / 32)
_SAMPLED = 1 << 16  # values of a tensor that one input adds to the histogram
# A few loud channels cause the peaks, and would drown the rest. Real ResNets did best with this weight.
_CLIPPING_COST = 0.25
# Beyond these magnitudes the function is flat, so a wider range would only waste steps.
_SATURATING = {"Sigmoid": 12.0, "Tanh": 4.0}


class Histogram:
    """The magnitudes that one tensor has taken."""

    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.int64)
        self.peak = 0.0
        self.finite = True

    def add(self, values: Array, rng: np.random.Generator) -> None:
        flat = np.asarray(values, np.float32).reshape(-1)
        if not flat.size:
            return
        extremes = np.abs([flat.min(), flat.max()])
        self.finite &= bool(np.isfinite(extremes).all())
        self.peak = max(self.peak, float(extremes.max()))
        if flat.size > _SAMPLED:
            flat = flat[rng.integers(0, flat.size, _SAMPLED)]
        bins = (np.abs(flat).view(np.int32) >> _SHIFT) - _FIRST_BIN
        self.counts += np.bincount(np.clip(bins, 0, _BINS - 1), minlength=_BINS)

    def best_range(self) -> float:
        """The range with the least squared error from rounding and clipping, down to 1/8 of the peak."""
        used = self.counts > 0
        values = np.minimum(_CENTRES[used], self.peak)
        ranges = self.peak * 2 ** (-np.arange(49) / 16)[:, None]
        rounding = np.minimum((ranges / 127) ** 2 / 12, values**2)
        clipping = _CLIPPING_COST * np.maximum(values - ranges, 0) ** 2
        return float(ranges[((rounding + clipping) @ self.counts[used]).argmin(), 0])


def calibrate(model: onnx.ModelProto, inputs: Iterable[Feeds]) -> dict[str, float]:
    """A scale for each float activation that stays finite, before the DLA's equal-scale rules."""
    flow = Dataflow(model)
    graph = flow.model.graph
    whole = _never_clipped(flow)
    useful = {name: _useful_range(value) for value, name in flow.activations.items()}
    # What a ReLU or SiLU hides gets its scale from its neighbours later.
    watched = [value for value in flow.activations if not flow.is_hidden(value)]
    graph.outputs.extend([value for value in watched if value.producer() and not value.is_graph_output()])
    reference = Reference(ir.serde.serialize_model(flow.model))
    histograms = {name_of(value): Histogram() for value in watched}
    rng = np.random.default_rng(0)
    for feeds in inputs:
        tensors = {**feeds, **reference.run(feeds)}
        for name, histogram in histograms.items():
            histogram.add(tensors.pop(name), rng)
    ranges = {
        name: min(histogram.peak if name in whole else histogram.best_range(), useful[name])
        for name, histogram in histograms.items()
        if histogram.finite
    }
    sources = [name_of(value) for value in graph.inputs if value in flow.activations]
    if not any(ranges.get(name) for name in sources or ranges):
        raise UsageError("The calibration inputs are all zero. Give typical inputs.")
    smallest = min(filter(None, ranges.values()))  # for dead tensors, which must not widen a shared scale
    return {name: float(np.float32(max(limit or smallest, 1e-30) / 127)) for name, limit in ranges.items()}


def _useful_range(value: ir.Value) -> float:
    limits = [_SATURATING.get(node.op_type, math.inf) for node in value.consumers()]
    return math.inf if value.is_graph_output() else max(limits, default=math.inf)


def _never_clipped(flow: Dataflow) -> set[str]:
    """The tensors after the last weighted layers. Their rare large values are the detections."""
    feeding: set[ir.Value | None] = set()
    for node in reversed(flow.model.graph):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") or not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    return {
        name for value, name in flow.activations.items() if value not in feeding or value.is_graph_output()
    }
