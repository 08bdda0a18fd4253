"""Decides whether a backend's outputs are right. docs/validation.md explains each threshold."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from dlarun.errors import UsageError
from dlarun.model.channels import ENOUGH_SAMPLES, Part, is_scores, per_channel, rms, split_parts
from dlarun.ports import Array

Outputs = Sequence[Mapping[str, Array]]


class Limits(NamedTuple):
    """All but `tiny_score` are relative."""

    error: float  # of a part, on each input
    score_error: float  # the same for probabilities, whose errors are exponential in the logit's
    channel: float  # of one channel, over all inputs
    channel_floor: float  # noise that any channel may carry, as a share of its part's magnitude
    labels: float  # share of integer values that may differ
    resolution: float  # references closer than this cannot be told apart; ten times this must be
    tiny_score: float  # probabilities below this may honestly come back as zero


LIMITS = {
    "fp16": Limits(0.05, 0.1, 0.1, 0.02, 0.05, 0.001, 1 / 1024),
    "int8": Limits(0.4, 0.6, 0.5, 0.15, 0.25, 0.01, 1 / 254),
}
BETWEEN_BACKENDS = {
    "fp16": Limits(0.01, 0.02, 0.03, 0.005, 0.02, 0.001, 0),
    "int8": Limits(0.1, 0.15, 0.2, 0.05, 0.1, 0.01, 0),
}
SMALLEST_NORMAL_FP16 = 2.0**-14
_USE_REAL_INPUTS = "give typical inputs with --inputs"


class Judgement(NamedTuple):
    """`valid` is None when nothing could tell. `failing` is the index of an input that shows the fault."""

    valid: bool | None
    reason: str
    failing: int | None
    outputs: dict[str, dict[str, float | None]]

    def to_json(self) -> dict[str, Any]:
        return self._asdict()


class _Wrong(Exception):
    def __init__(self, reason: str, index: SupportsInt) -> None:
        super().__init__(reason)
        self.index = int(index)


class _Unchecked(Exception):
    pass


def judge(outputs: Outputs, references: Outputs | None, precision: str) -> Judgement:
    """Judge a backend's outputs, one dict per input, against ONNX Runtime's for the same inputs."""
    limits = _limits(LIMITS, precision)
    if references is not None:
        return _compare(outputs, references, limits, must_tell=True)
    for index, arrays in enumerate(outputs):
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                return Judgement(False, f"output {name!r} holds NaN or infinity", index, {})
    return Judgement(None, "there is no reference model; give one with --onnx", None, {})


def agree(a: Outputs, b: Outputs, precision: str) -> Judgement:
    """The stricter check between two DLA backends, which run the same graph on the same bytes."""
    return _compare(a, b, _limits(BETWEEN_BACKENDS, precision), must_tell=False)


def closeness(actual: Array, expected: Array) -> dict[str, float | None]:
    """The worst cosine, relative error and absolute error over the inputs, which are on axis 0."""
    a, e = (np.asarray(array, np.float64).reshape(len(array), -1) for array in (actual, expected))
    with np.errstate(all="ignore"):
        size = rms(e, 1)
        live = size > 0
        cosines = np.mean(a * e, 1) / np.maximum(rms(a, 1) * size, 1e-300)
        figures = {
            "cosine": np.minimum(cosines[live], 1).min() if live.any() else math.nan,
            "error": (rms(a - e, 1) / size)[live].max() if live.any() else math.nan,
            "max_abs_error": np.abs(a - e).max(),
        }
    return {key: float(value) if math.isfinite(value) else None for key, value in figures.items()}


def _limits(table: Mapping[str, Limits], precision: str) -> Limits:
    if precision not in table:
        raise UsageError(f"Unknown precision {precision!r}. Choose {' or '.join(table)}.")
    return table[precision]


def _compare(outputs: Outputs, references: Outputs, limits: Limits, must_tell: bool) -> Judgement:
    if len(outputs) != len(references):
        raise UsageError(f"{len(outputs)} outputs need as many references, not {len(references)}.")
    figures: dict[str, dict[str, float | None]] = {}
    faults, doubts, told_apart = [], [], False
    for name in references[0] if references else ():
        try:
            whole = _gather(name, outputs, references)
            if whole.expected.size:
                figures[name] = closeness(whole.actual, whole.expected)
                told_apart |= _check_output(whole, limits)
        except _Wrong as fault:
            faults.append((f"output {name!r} {fault}", fault.index))
        except _Unchecked as doubt:
            doubts.append(f"output {name!r} {doubt}; {_USE_REAL_INPUTS}")
    if faults:
        return Judgement(False, *faults[0], figures)
    if must_tell and not told_apart:
        doubts.append(
            f"the outputs change too little between inputs to reveal a stale one; {_USE_REAL_INPUTS}"
        )
    if doubts:
        return Judgement(None, doubts[0], None, figures)
    return Judgement(True, f"within limits on {len(outputs)} inputs", None, figures)


def _gather(name: str, outputs: Outputs, references: Outputs) -> Part:
    """One output over all inputs. A result whose size follows the data, like NMS's, is padded."""
    actual, expected = [], []
    for index, (got, wanted) in enumerate(zip(outputs, references, strict=True)):
        if name not in got:
            raise _Wrong("is missing", index)
        a, e = np.asarray(got[name]), np.asarray(wanted[name])
        if a.squeeze().shape != e.squeeze().shape:
            raise _Wrong(f"has shape {a.shape}, not {e.shape}", index)
        actual.append(a.reshape(e.shape))
        expected.append(e)
    if len({array.shape for array in expected}) > 1:
        longest = max(array.size for array in expected)
        actual, expected = (
            [np.pad(x.ravel(), (0, longest - x.size)) for x in xs] for xs in (actual, expected)
        )
    return Part("", np.array(actual, np.float64), np.array(expected, np.float64))


def _check_output(whole: Part, limits: Limits) -> bool:
    """Raises unless the output is right. Returns whether it also told the inputs apart."""
    _, actual, expected = whole
    undefined = ~np.isfinite(expected)
    broken = _rows(~np.isfinite(actual) & ~undefined).any(1)
    if broken.any():
        raise _Wrong("holds NaN or infinity", broken.argmax())
    unmatched = (undefined & (actual != expected)).any()  # an equal infinity, as in a mask, is right
    actual[undefined] = expected[undefined] = 0
    doubt = _Unchecked("is NaN or infinite in the reference too") if unmatched else None
    told_apart = False
    if np.ptp(expected) and all(np.array_equal(array, np.rint(array)) for array in (expected, actual)):
        told_apart = _check_labels(_rows(actual), _rows(expected), limits)
    else:
        for part in split_parts(whole):
            try:
                told_apart |= _check_part(part, limits)
            except _Unchecked as unchecked:
                doubt = unchecked
    if doubt:
        raise doubt
    return told_apart


def _check_part(part: Part, limits: Limits) -> bool:
    actual, expected = _rows(part.actual), _rows(part.expected)
    scores = is_scores(expected)
    try:
        _check_error(actual, expected, limits.score_error if scores else limits.error)
        for axis in range(1, part.expected.ndim):
            if part.expected.shape[axis] > 1:
                _check_channels(part, axis, limits, scores)
        return _check_order(actual, expected, limits.resolution * float(rms(expected)))
    except _Wrong as fault:
        where = f"in its {part.label} " if part.label else ""
        tiny = limits.tiny_score if scores else SMALLEST_NORMAL_FP16
        if max(np.abs(expected).max(), np.abs(actual).max() / 2) < tiny:
            raise _Unchecked(f"{where}is too small on these inputs for this precision to show") from None
        raise _Wrong(f"{where}{fault}", fault.index) from None


def _rows(array: Array) -> Array:
    return array.reshape(len(array), -1)


def _magnitude(rows: Array, mean: "Array | float") -> Array:
    """The size of each row, with a common offset discounted, since it would hide errors."""
    return np.asarray(np.minimum(rms(rows, 1), rms(rows - mean, 1) + 0.1 * rms(rows, 1)))


def _check_error(actual: Array, expected: Array, limit: float) -> None:
    size = _magnitude(expected, expected.mean())
    # An input that leaves the output nearly empty is still subject to the noise of a full one.
    errors = rms(actual - expected, 1) / np.maximum(size, max(0.5 * float(rms(size)), 1e-30))
    if errors.max() > limit:
        zeroed = not actual[errors.argmax()].any()
        problem = "is all zero" if zeroed else f"is off by {min(errors.max(), 1e4):.1%}, limit {limit:.0%}"
        raise _Wrong(problem, errors.argmax())


def _check_channels(part: Part, axis: int, limits: Limits, scores: bool) -> None:
    """A fault in a few channels hides in the whole output's error. Honest noise is spread evenly."""
    expected = per_channel(part.expected, axis)
    difference = per_channel(part.actual - part.expected, axis)
    errors, size = rms(difference, 1), _magnitude(expected, expected.mean())
    typical = size.max() if scores else rms(size)
    floor = np.full_like(size, max(limits.channel_floor * typical, 4 * np.median(errors)))
    inputs = len(part.expected)
    if limits.resolution < 0.01 and not scores and expected.shape[1] >= ENOUGH_SAMPLES * inputs:
        # FP16 keeps small numbers, so a channel of small gain has small noise, unless a ReLU cut it.
        spread = expected.std(1)
        gain = np.minimum(4 * spread / max(rms(spread), 1e-30), 1)
        floor = np.where(expected.all(1), np.minimum(floor, floor * gain + limits.tiny_score), floor)
    excess = errors - (limits.channel * (1.5 if scores else 1) * size + floor)
    if excess.max() > 0:
        worst = excess.argmax()
        place = f"index {worst} of axis {axis - 1}"
        raise _Wrong(
            f"is off by {errors[worst]:.3g} at {place}, where values are about {rms(expected[worst]):.3g}",
            rms(difference[worst].reshape(inputs, -1), 1).argmax(),
        )


def _distances(a: Array, b: Array) -> Array:
    """The RMS difference between each row of `a` and each row of `b`."""
    centre = b.mean(0)
    a, b = a - centre, b - centre
    squares = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    return np.asarray(np.sqrt(np.maximum(squares, 0) / a.shape[1]))


def _check_order(actual: Array, expected: Array, resolution: float) -> bool:
    """Each output must be nearer its own input's reference than another's, and move as they move."""
    apart, moved, to = (
        _distances(expected, expected),
        _distances(actual, actual),
        _distances(actual, expected),
    )
    own = to.diagonal()[:, None]
    distinct = apart > resolution
    borrowed = (to < own) & (to < apart / 2)
    stuck = moved < apart / 4
    for wrong, problem in (
        (stuck, "barely changes from input {j} to {i}"),
        (borrowed, "belongs to input {j}"),
    ):
        pairs = np.argwhere(wrong & (apart > 10 * resolution))
        if len(pairs):
            i, j = pairs[-1]
            raise _Wrong(f"{problem.format(i=i, j=j)}, so it is stale", i)
    clear = (own < to) & (own < apart) & ~stuck
    return bool(distinct.any() and not borrowed[distinct].any() and (clear & clear.T)[distinct].mean() > 0.5)


def _check_labels(actual: Array, expected: Array, limits: Limits) -> bool:
    """Integer results, such as ArgMax's. Near ties flip, so count the differences."""
    count, size = expected.shape
    if size > 1 and all(len(np.unique(row)) == size <= np.ptp(row) for row in expected):  # TopK: any order
        wrong = np.array([np.isin(a, e, invert=True).sum() for a, e in zip(actual, expected, strict=True)])
    else:
        wrong = (actual != expected).sum(1)
    for differing, total in ((wrong.max(), size), (wrong.sum(), count * size)):
        allowed = limits.labels * total
        if differing > max(allowed + 2 * math.sqrt(allowed * (1 - limits.labels)), 1):
            raise _Wrong(
                f"differs in {differing} of {total} values, limit {limits.labels:.0%}", wrong.argmax()
            )
    own = (actual != expected).sum(1)
    told_apart = False
    for index in range(count):
        apart, to = (expected != expected[index]).sum(1), (expected != actual[index]).sum(1)
        if len(
            others := np.flatnonzero((apart > max(16, 10 * limits.resolution * size)) & (4 * to < own[index]))
        ):
            raise _Wrong(f"belongs to input {others[0]}, so it is stale", index)
        if (to < own[index]).any() and size > 1 and 4 * to.min() < own[index]:
            return False
        told_apart |= bool((apart > 2 * (own + own[index])).any())
    return told_apart
