"""Streams calibration inputs from files or an iterable, and holds some out for validation."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from dlarun.errors import UsageError
from dlarun.model.inputs import ARRAY_SUFFIXES, Feeds, as_feeds, list_files, read_arrays
from dlarun.model.preprocess import IMAGE_SUFFIXES, USAGE, Preprocess
from dlarun.ports import Port

DATA_SUFFIXES = (*ARRAY_SUFFIXES, *IMAGE_SUFFIXES)
# Positions in the stream, whose length may be unknown. Far apart, since neighbours are often alike.
HELD_OUT = (1, 3, 11, 23, 47, 95, 191, 383)
_FEWEST_TO_HOLD_OUT = 4


def data_files(path: Path) -> list[Path]:
    return list_files(path, DATA_SUFFIXES) if path.is_dir() else [path]


def stream_feeds(
    items: Iterable[Any], ports: Sequence[Port], preprocess: Preprocess | None
) -> Iterator[Feeds]:
    """Each item is {name: array}, the only input's array, or the path of an array file or an image."""
    for are_images, group in groupby(enumerate(items), lambda pair: _is_image(pair[1])):
        if are_images:
            yield from _image_batches((item for _, item in group), ports, preprocess)
            continue
        for index, item in group:
            if isinstance(item, str | os.PathLike):
                yield from read_arrays(Path(item), ports)
            else:
                yield from as_feeds(item, ports, f"Calibration input {index}")


def _is_image(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).suffix.lower() in IMAGE_SUFFIXES


def _image_batches(
    paths: Iterator[Any], ports: Sequence[Port], preprocess: Preprocess | None
) -> Iterator[Feeds]:
    if preprocess is None:
        raise UsageError(f"Calibrating from images needs --preprocess, which is never guessed. {USAGE}")
    if len(ports) != 1:
        names = [port.name for port in ports]
        raise UsageError(f"Images feed one input, but the model takes {names}. Calibrate from .npz files.")
    (port,) = ports
    single = port._replace(shape=(1, *port.shape[1:]))
    for path in paths:
        batch = preprocess.load(path, port)  # a short last batch repeats its first image
        for row, following in zip(batch[1:], paths, strict=False):
            row[...] = preprocess.load(following, single)[0]
        yield {port.name: batch}


def hold_out(stream: Iterable[Feeds], held: list[Feeds]) -> Iterator[Feeds]:
    """Yield the inputs to calibrate on, and append the others to `held`.

    Fewer than four are too few to spare any. Then all are used, and `held` gets displaced copies.
    """
    first: list[Feeds] = []
    for index, feeds in enumerate(stream):
        if index < _FEWEST_TO_HOLD_OUT:
            first.append(feeds)
        if index in HELD_OUT:
            held.append(feeds)
        else:
            yield feeds
    if not first:
        raise UsageError("The calibration data is empty. Give a few hundred typical inputs.")
    if len(first) < _FEWEST_TO_HOLD_OUT:
        yield from held
        held[:] = [_displaced(feeds, thirds) for feeds in first for thirds in (1, 2)]


def _displaced(feeds: Feeds, thirds: int) -> Feeds:
    """Rolled along the longest axis, which is never the colours of an image."""
    return {
        name: np.roll(x, max(max(x.shape) * thirds // 3, 1), int(np.argmax(x.shape))) if x.ndim else x
        for name, x in feeds.items()
    }
