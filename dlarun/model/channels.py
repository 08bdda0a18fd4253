"""Finds the parts of an output that differ in magnitude by design, such as a detector's boxes and scores."""

from typing import NamedTuple

import numpy as np

from dlarun.ports import Array

ENOUGH_SAMPLES = 16  # per channel and input, to speak of a channel's own spread
_BOX_CHANNELS = 4
_SLACK = 1e-6  # a fast sigmoid strays a little outside 0..1


class Part(NamedTuple):
    """Some channels of an output. Both arrays have the inputs on axis 0."""

    label: str  # "" for the whole output
    actual: Array
    expected: Array


def per_channel(array: Array, axis: int) -> Array:
    """`array` as (channels, every value of the channel over all inputs)."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def rms(array: Array, axis: int | None = None) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(array), axis)))


def is_scores(expected: Array) -> bool:
    """Whether these could be probabilities."""
    return bool(expected.min() >= -_SLACK and 0 < expected.max() <= 1 + _SLACK)


def is_map_side(expected: Array, axis: int) -> bool:
    """Whether this is the height or width of NCHW maps. The channels of NHWC are its shortest axis."""
    return expected.ndim == 5 and axis > 2 and expected.shape[axis] > min(expected.shape[2:])


def split_parts(part: Part) -> list[Part]:
    """Take the quiet channels apart from the loud ones, going by the reference alone."""
    for axis in range(2, part.expected.ndim):  # after the inputs and the batch
        if part.expected.shape[axis] > 1 and (quiet := _quiet_channels(part.expected, axis)) is not None:
            loud = Part(part.label, *(np.compress(~quiet, array, axis) for array in part[1:]))
            first, last = np.flatnonzero(quiet)[[0, -1]]
            label = "small channels" if part.label else f"channels {first} to {last} of axis {axis - 1}"
            apart = Part(label, *(np.compress(quiet, array, axis) for array in part[1:]))
            return [apart, *split_parts(loud._replace(label="large channels"))]
    return [part]


def _quiet_channels(expected: Array, axis: int) -> "Array | None":
    rows = per_channel(expected, axis)
    size, spread = rms(rows, 1), rows.std(1)
    scores = (rows.min(1) >= -_SLACK) & (rows.max(1) <= 1 + _SLACK)
    if scores.all():
        quiet = _after_normalised_boxes(expected, axis, size)
    elif (scores & (size > 0)).any():
        quiet = scores
    else:
        quiet = _below_gap(size)
    if not size[quiet].any():
        return None
    # Rounding noise follows a channel's gain. One that is small by chance is as noisy as the rest.
    if not scores.all() and 4 * np.median(spread[quiet]) >= np.median(spread[~quiet]):
        return None
    if rows.shape[1] < ENOUGH_SAMPLES * len(expected) and not (quiet.sum() >= 8 and _is_one_run(quiet)):
        return None
    # After a ReLU, dead and tiny channels are ordinary, and rounding may well erase them.
    if rows.min() == 0 and np.mean(rows[~quiet] == 0) > 0.1:
        return None
    return quiet


def _after_normalised_boxes(expected: Array, axis: int, size: Array) -> Array:
    """Where boxes lie in 0..1 too: the channels after the first four, if those are far smaller."""
    quiet = np.arange(len(size)) >= _BOX_CHANNELS
    if not quiet.any() or np.allclose(expected.sum(axis), 1, atol=0.01):  # a softmax has no boxes
        return np.zeros_like(quiet)
    boxes, following = size[~quiet], size[quiet]
    # The step must be sharp, or the edge of a mask would pass for boxes.
    step = max(0.05 * boxes.max(), 4 * np.median(following[:_BOX_CHANNELS]), 4 * np.median(following))
    return np.asarray(quiet & (boxes.min() > step))


def _below_gap(size: Array) -> Array:
    """One run of channels, a fifth of all or more, that are at least 8 times smaller than the others."""
    ordered = np.sort(size)
    steps = np.flatnonzero(ordered[1:] > 8 * ordered[:-1])
    if len(steps) and (quiet := size <= ordered[steps[-1]]).mean() >= 0.2 and _is_one_run(quiet):
        return np.asarray(quiet)
    return np.zeros(len(size), bool)


def _is_one_run(mask: Array) -> bool:
    return bool(np.ptp(np.flatnonzero(mask)) + 1 == mask.sum())
