"""What `dlarun inspect` prints: a pure function of what it found."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from dlarun.formats.sniff import KINDS
from dlarun.reporting import inspection_parts as parts
from dlarun.reporting import inspection_trtexec as trtexec
from dlarun.reporting.inspection_parts import Block, Facts, count, dims, facts, listing, rows, size
from dlarun.reporting.text import printable

_COMPILERS = {
    "tensorrt": "TensorRT; cuDLA runs it, in hybrid or standalone mode, and the TensorRT runtime does not",
    "open": "the open NVDLA toolchain; it is not made for a Jetson",
    "emulator": "dlarun's emulator; only the emulator runs it",
}
_POOLS = {"sram": "SRAM", "local_dram": "local DRAM", "global_dram": "global DRAM"}
_CORE_NOTE = "The DLA core is chosen when the file is loaded. It is not stored in the file."


def render_inspection(found: Facts) -> str:
    length = f", {size(found['file_size'])}" if "file_size" in found else ""
    return parts.joined(
        [
            printable(f"{found['path']}: {KINDS[found['kind']]}{length}"),
            *_RENDERERS[found["kind"]](found),
            *(_profile(found["profile"]) if "profile" in found else ()),
            listing("Problems", found["problems"]),
        ]
    )


def _directed(found: Facts) -> list[tuple[str, Facts]]:
    return [("in", port) for port in found["inputs"]] + [("out", port) for port in found["outputs"]]


def _ports(found: Facts) -> Block:
    cells = [(way, port["name"], dims(port["shape"]), port["dtype"]) for way, port in _directed(found)]
    return rows(cells, ("", "name", "shape", "type"))


def _tensors(found: Facts) -> Block:
    cells = [
        (
            *(way, tensor["name"], dims(tensor["shape"]), tensor["dtype"], tensor["format"]),
            None if tensor["logical_size"] is None else f"{tensor['logical_size']:,}",
            f"{tensor['size']:,}",
            ", ".join(map(str, tensor["strides"][:3])),
        )
        for way, tensor in _directed(found)
    ]
    headers = ("", "name", "shape", "type", "format", "bytes", "padded", "strides: item, row, surface")
    return rows(cells, headers, right=(5, 6))


def _loadable(found: Facts) -> Iterator[Block]:
    tasks = Counter((task["runs_on"] or f"consumer {task['consumer']}").upper() for task in found["tasks"])
    second = found["second_version"]
    yield facts(
        ("Built by", _COMPILERS[found["compiler"]]),
        ("Format", found["version"] + (f" (second version {second})" if second else "")),
        ("DLA program", ", ".join(found["program_versions"])),
        ("Tasks", ", ".join(f"{number} on the {where}" for where, number in tasks.items())),
        ("Weights", size(found["weight_bytes"])),
        ("Memory", f"{size(found['sram_bytes'])} of SRAM, {size(found['dram_bytes'])} of DRAM"),
        ("Pools", ", ".join(f"{_POOLS[pool]} {size(nbytes)}" for pool, nbytes in found["pools"].items())),
        ("Reformats", f"{len(found['reformats'])}, on the DLA" if found["reformats"] else None),
    )
    yield _tensors(found)
    yield listing(count(len(found["layers"]), "ONNX layer"), found["layers"]) or "It keeps no layer names."
    yield listing("Warnings", found["warnings"])
    if any(tensor["dtype"] == "int8" for _, tensor in _directed(found)):
        yield "A loadable holds no INT8 scales for its inputs and outputs. Keep them beside it."
    if all(task["core"] == -1 for task in found["tasks"]):
        yield _CORE_NOTE


def _engine(found: Facts) -> Iterator[Block]:
    release = f"{found['product']} {found['tensorrt_version']}"
    prefix = f"{size(found['plan_offset'])} before the plan; dlarun skips it, and trtexec does not"
    loadables = found["loadables"]
    none_found = "no loadable found; that does not show that the engine avoids the DLA"
    yield facts(
        ("Built by", f"dlarun's emulator, posing as {release}" if found["emulated"] else release),
        ("Length", "cut short" if found["truncated"] else "complete"),
        ("Metadata", prefix if found["plan_offset"] else None),
        ("Loads here", "yes" if found["can_load"] else f"no. {found['load_error']}"),
        ("Loadables", f"{len(loadables)} found" if loadables else none_found),
    )
    for index, loadable in enumerate(loadables[: parts.MAX_ROWS]):
        layers = count(len(loadable["layers"]), "named layer")
        saved = f", saved as {loadable['saved_as']}" if loadable["saved_as"] else ""
        yield printable(
            f"Loadable {index}: {size(loadable['size'])} at byte {loadable['offset']:,}, {layers}{saved}"
        )
        yield _tensors(loadable)
    if found["placement"]:
        yield parts.placement(found["placement"])
    else:
        yield "The placement is unknown. Inspect the engine where it loads, or the log of a --verbose build."
    yield _CORE_NOTE


def _profile(profile: Facts) -> Iterator[Block]:
    if profile["layers"] is None:
        yield f"No layer times. {printable(profile['reason'])}"
        return
    yield "Layer times, emulated: they say nothing of a real DLA." if profile["emulated"] else "Layer times:"
    yield parts.layer_times(profile["layers"])


def _bundle(found: Facts) -> Iterator[Block]:
    share = found["dla_share"]
    yield facts(
        ("Model", found["name"]),
        (
            "Precision",
            found["precision"] + (" (made-up scales, for timing only)" if found["timing_only"] else ""),
        ),
        (
            "Backends",
            ", ".join(found["backends"]) + (" (built with the emulator)" if found["emulated"] else ""),
        ),
        ("Split", f"{share:.1%} of the multiply-adds run on the DLA" if found["split"] else None),
    )
    yield _ports(found)
    yield listing("Rewrites", found["rewrites"])
    outside = [layer for layer in found["placement"] if layer["stage"] != "dla"]
    yield listing(
        "Outside the DLA", [f"{layer['name']} ({layer['op']}, {layer['stage']})" for layer in outside]
    )
    for title, key in (("Failed builds", "failures"), ("Skipped", "skipped")):
        yield listing(title, [f"{backend}: {why}" for backend, why in found[key].items()])
    for artifact in found["artifacts"]:
        yield f"--- {printable(' and '.join(artifact['backends']))} ---"
        yield render_inspection({**artifact, "problems": []}).replace(f"\n\n{_CORE_NOTE}", "")
    yield _CORE_NOTE


def _onnx(found: Facts) -> Iterator[Block]:
    yield facts(
        ("Producer", found["producer"]),
        ("Versions", f"IR {found['ir_version']}, opset {found['opset']}"),
        ("Nodes", f"{found['nodes']:,}: " + ", ".join(f"{n} {op}" for op, n in found["ops"].items())),
        ("Parameters", f"{found['parameters']:,}"),
    )
    yield _ports(found)
    yield listing("Weights in other files", found["external_files"])
    yield "`dlarun check` says which layers fit the DLA."


def _calibration(found: Facts) -> Iterator[Block]:
    scales = found["scales"]
    yield facts(
        ("TensorRT", found["tensorrt_version"]), ("Algorithm", found["algorithm"]), ("Tensors", len(scales))
    )
    cells = [(f"{s:.6g}", f"{127 * s:.6g}", name) for name, s in scales.items() if s is not None]
    yield rows(cells, ("scale", "range", "tensor"), right=(0, 1))
    yield listing("Scales that are not positive and finite", found["unusable"])


_RENDERERS: dict[str, Callable[[Facts], Iterable[Block]]] = {
    "loadable": _loadable,
    "engine": _engine,
    "bundle": _bundle,
    "onnx": _onnx,
    "calibration-cache": _calibration,
    "timing-cache": lambda _: ["It is not an engine, and cannot be run: it only speeds up later builds."],
    "layer-info": lambda found: [parts.placement(found)],
    "trtexec-log": trtexec.log,
    "trtexec-times": trtexec.times,
    "trtexec-profile": trtexec.profile,
}
