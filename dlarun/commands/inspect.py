"""`dlarun inspect`: what a file is, and where its layers run."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from dlarun.commands.inspect_artifacts import Request, describe_bundle, describe_engine, describe_loadable
from dlarun.errors import FileError, UsageError
from dlarun.formats.calibration import read_cache
from dlarun.formats.files import as_text, map_file, naming
from dlarun.formats.layer_info import read_layer_info
from dlarun.formats.loadable import dotted
from dlarun.formats.sniff import KINDS, sniff
from dlarun.formats.trtexec_exports import read_profile, read_times
from dlarun.formats.trtexec_log import read_log
from dlarun.storage import StrPath

MAX_JSON_BYTES = 1 << 30
_RUNNABLE = {"loadable": describe_loadable, "engine": describe_engine, "bundle": describe_bundle}
_EXPORTS = {"trtexec-times": read_times, "trtexec-profile": read_profile, "layer-info": read_layer_info}


def inspect(
    path: StrPath,
    *,
    extract: StrPath | None = None,
    profile: bool = False,
    core: int = 0,
    shapes: Mapping[str, Sequence[int]] | None = None,
    emulate: bool | str | None = None,
) -> dict[str, Any]:
    """Describe a file by its content. `problems` lists damage that did not stop it from being read.

    `extract` is a folder for the loadables inside an engine. `profile` runs the file on `core`, with
    `shapes` for its open dimensions, and times its layers.
    """
    path = os.fspath(path)
    kind = sniff(path)
    if extract is not None and kind != "engine":
        raise UsageError(f"--extract saves the loadables inside an engine, but {path} is {KINDS[kind]}.")
    if profile and kind not in _RUNNABLE:
        raise UsageError(f"--profile runs a loadable, engine or bundle, but {path} is {KINDS[kind]}.")
    with naming(path):
        if kind in _RUNNABLE:
            found = _RUNNABLE[kind](path, Request(extract, profile, core, shapes, emulate))
        else:
            view = map_file(path)
            found = {"file_size": len(view), **_describe(kind, path, view)}
    return {"kind": kind, "path": path, "problems": [], **found}


def _describe(kind: str, path: str, view: memoryview) -> Mapping[str, Any]:
    if kind == "trtexec-log":
        return {"runs": read_log(view)}
    if kind in _EXPORTS:
        if len(view) > MAX_JSON_BYTES:
            raise FileError(f"JSON is read up to {MAX_JSON_BYTES >> 30} GiB. Export a shorter run.")
        return _EXPORTS[kind](as_text(view))
    if kind == "onnx":
        from dlarun.formats.onnx_model import describe_model

        return describe_model(view)
    return _describe_calibration(path) if kind == "calibration-cache" else {}


def _describe_calibration(path: str) -> dict[str, Any]:
    cache = read_cache(path)
    return {
        "header": cache.header,
        "tensorrt_version": dotted(cache.tensorrt_version),
        "algorithm": cache.algorithm,
        "scales": {name: scale if math.isfinite(scale) else None for name, scale in cache.scales.items()},
        "unusable": [name for name, scale in cache.scales.items() if not 0 < scale < math.inf],
    }
