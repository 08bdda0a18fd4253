"""The checks that one part of an output must pass. Arrays are finite, with the inputs on axis 0."""

import math
from typing import NamedTuple, SupportsInt

import numpy as np

from dlarun.model.channels import ENOUGH_SAMPLES, Part, is_map_side, is_scores, per_channel, rms
from dlarun.ports import Array

SMALLEST_NORMAL_FP16 = 2.0**-14


class Limits(NamedTuple):
    """All but `tiny_score` are relative."""

    error: float  # of a part, averaged over the inputs; one input may reach twice this
    score_error: float  # the same for probabilities, whose errors are exponential in the logit's
    offset: float  # how much of an offset common to all values counts as magnitude
    channel: float  # of one channel, over all inputs
    channel_floor: float  # noise that any channel may carry, as a share of its part's magnitude
    labels: float  # share of integer values that may differ
    resolution: float  # references closer than this cannot be told apart; ten times this must be
    tiny_score: float  # probabilities below this may honestly come back as zero
    floating: bool  # whether small numbers keep their precision beside large ones


class Wrong(Exception):
    """`index` is an input that shows the fault."""

    def __init__(self, reason: str, index: SupportsInt) -> None:
        super().__init__(reason)
        self.index = int(index)


class Unchecked(Exception):
    """These inputs cannot show whether the output is right."""


def check_part(part: Part, limits: Limits) -> bool:
    """Raises unless the part is right. Returns whether it also told the inputs apart."""
    actual, expected = by_input(part.actual), by_input(part.expected)
    scores = is_scores(expected)
    resolution = limits.resolution * float(rms(expected))
    where = f"in its {part.label} " if part.label else ""
    try:
        _check_values(part, limits, scores, resolution)
    except Wrong as fault:
        tiny = limits.tiny_score if scores else SMALLEST_NORMAL_FP16
        if (np.abs(actual - expected) <= tiny + limits.channel_floor * np.abs(expected) * scores).all():
            raise Unchecked(f"{where}is too small on these inputs for this precision to show") from None
        raise Wrong(f"{where}{fault}", fault.index) from None
    return _check_order(actual, expected, resolution, where)


def _check_values(part: Part, limits: Limits, scores: bool, resolution: float) -> None:
    actual, expected = by_input(part.actual), by_input(part.expected)
    _check_error(actual, expected, limits.score_error if scores else limits.error, limits.offset)
    for axis in range(1, part.expected.ndim):
        if part.expected.shape[axis] > 1:
            _check_shift(part, axis, resolution)
            # Honest errors in a mask gather where its logits are near zero, so rows are not judged apart.
            if not (scores and is_map_side(part.expected, axis)):
                _check_channels(part, axis, limits, scores)
    if not scores:
        _check_pattern(actual, expected, resolution)


def by_input(array: Array) -> Array:
    return array.reshape(len(array), -1)


def _magnitude(rows: Array, offset: float) -> Array:
    """The size of each row. An offset common to all would hide errors, so only part of it counts."""
    size = rms(rows, 1)
    return np.asarray(np.minimum(size, rms(rows - rows.mean(), 1) + offset * size))


def _check_error(actual: Array, expected: Array, limit: float, offset: float) -> None:
    size = _magnitude(expected, offset)
    # An input that leaves the output nearly empty is still subject to the noise of a full one.
    errors = rms(actual - expected, 1) / np.maximum(size, max(0.5 * float(rms(size)), 1e-30))
    for error, most in ((errors.mean(), limit), (errors.max(), 2 * limit)):
        if error > most:
            zeroed = not actual[errors.argmax()].any()
            problem = "is all zero" if zeroed else f"is off by {min(error, 1e4):.1%}, limit {most:.0%}"
            raise Wrong(problem, errors.argmax())


def _check_pattern(actual: Array, expected: Array, resolution: float) -> None:
    """Logits around -10 are within INT8's limit of any others, so the pattern itself must show."""
    spread = expected.std(1)
    patterned = np.flatnonzero(spread > max(5 * resolution, 0.5 * rms(spread)))
    if expected.shape[1] < 4 * ENOUGH_SAMPLES or not len(patterned):
        return
    a, e = (rows[patterned] - rows[patterned].mean(1, keepdims=True) for rows in (actual, expected))
    correlations = np.mean(a * e, 1) / np.maximum(rms(a, 1) * rms(e, 1), 1e-300)
    if correlations.min() < 0.25 or correlations.max() < 0.6:
        worst = correlations.argmin()
        raise Wrong(f"has a correlation of {correlations[worst]:.2f} with the reference", patterned[worst])


def _check_shift(part: Part, axis: int, resolution: float) -> None:
    """Neighbours are often alike, so values that are off by one place can stay within every limit."""
    errors = rms(by_input(part.actual - part.expected), 1)
    if (error := rms(errors)) > 3 * resolution:
        for step in (-1, 1):
            if rms(part.actual - np.roll(part.expected, step, axis)) < 0.6 * error:
                raise Wrong(f"is shifted by one along axis {axis - 1}", errors.argmax())


def _check_channels(part: Part, axis: int, limits: Limits, scores: bool) -> None:
    """A fault in a few channels hides in the whole output's error. Honest noise is spread evenly."""
    expected = per_channel(part.expected, axis)
    difference = per_channel(part.actual - part.expected, axis)
    errors, size = rms(difference, 1), _magnitude(expected, 0.1)
    typical = size.max() if scores else rms(size)
    floor = np.full_like(
        size, max(limits.channel_floor * typical, 4 * np.median(errors), scores * limits.tiny_score / 4)
    )
    inputs = len(part.expected)
    if limits.floating and not scores and expected.shape[1] >= ENOUGH_SAMPLES * inputs:
        # FP16 keeps small numbers, so a channel of small gain has small noise, unless a ReLU cut it.
        spread = expected.std(1)
        gain = np.minimum(4 * spread / max(rms(spread), 1e-30), 1)
        floor = np.where(expected.all(1), np.minimum(floor, floor * gain + limits.tiny_score), floor)
    excess = errors - (limits.channel * (1.5 if scores else 1) * size + floor)
    if excess.max() > 0:
        worst = excess.argmax()
        place = f"index {worst} of axis {axis - 1}"
        raise Wrong(
            f"is off by {errors[worst]:.3g} at {place}, where values are about {rms(expected[worst]):.3g}",
            rms(difference[worst].reshape(inputs, -1), 1).argmax(),
        )


def _distances(a: Array, b: Array) -> Array:
    """The RMS difference between each row of `a` and each row of `b`."""
    centre = b.mean(0)
    a, b = a - centre, b - centre
    squares = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    return np.asarray(np.sqrt(np.maximum(squares, 0) / a.shape[1]))


def _check_order(actual: Array, expected: Array, resolution: float, where: str) -> bool:
    """Each output must be nearer its own input's reference than another's, and move as they move."""
    apart, moved, to = (
        _distances(expected, expected),
        _distances(actual, actual),
        _distances(actual, expected),
    )
    own = to.diagonal()[:, None]
    borrowed = (to < own) & (to < apart / 2)
    stuck = moved < apart / 4
    # Honest noise can carry a handful of values to another input's. It cannot carry many the same way.
    decisive = apart > (10 if expected.shape[1] >= ENOUGH_SAMPLES else 40) * resolution
    for wrong, problem in (
        (stuck, "barely changes from input {j} to {i}"),
        (borrowed, "belongs to input {j}"),
    ):
        if len(pairs := np.argwhere(wrong & decisive)):
            i, j = pairs[-1]
            raise Wrong(f"{where}{problem.format(i=i, j=j)}, so it is stale", i)
    suspect = borrowed & (apart > max(resolution, 3 * np.median(own)))
    suspect |= (moved < apart / 20) & (apart > 2 * resolution)
    clear = (own < to) & (own < apart) & (apart > resolution) & ~stuck
    return bool((clear & clear.T).any() and not suspect.any())


def check_labels(actual: Array, expected: Array, limits: Limits) -> bool:
    """Integer results, such as ArgMax's. Near ties flip, so count the differences."""
    count, size = expected.shape
    are_indices = size > 1 and all(len(np.unique(row)) == size <= np.ptp(row) for row in expected)

    def differences(row: Array) -> Array:
        """From each reference. Indices, as TopK gives, may come in any order."""
        return np.asarray((~np.isin(expected, row) if are_indices else expected != row).sum(1))

    apart, to = (np.array([differences(row) for row in rows]) for rows in (expected, actual))
    wrong = to.diagonal()
    for differing, total in ((wrong.max(), size), (wrong.sum(), count * size)):
        allowed = limits.labels * total
        if differing > max(allowed + 2 * math.sqrt(allowed * (1 - limits.labels)), 1):
            raise Wrong(
                f"differs in {differing} of {total} values, limit {limits.labels:.0%}", wrong.argmax()
            )
    own = wrong[:, None]
    borrowed = 4 * to < own
    if len(pairs := np.argwhere(borrowed & (apart > max(ENOUGH_SAMPLES, 10 * limits.resolution * size)))):
        raise Wrong(f"belongs to input {pairs[0, 1]}, so it is stale", pairs[0, 0])
    return bool((apart > 2 * (own + own.T)).any() and not borrowed.any())
