"""The two levels of `dlarun validate` that compute nothing: structure and interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dlarun.builder.bundle import Bundle
from dlarun.builder.interface import match_layouts
from dlarun.commands.build import resolve
from dlarun.errors import DlarunError, FileError, Unavailable, UsageError
from dlarun.formats.engine import check_engine, find_loadables, read_engine
from dlarun.formats.files import map_file, naming
from dlarun.formats.interface import as_ports, mismatches
from dlarun.formats.loadable import Loadable, check_structure, read_loadable, stride_warnings
from dlarun.formats.sniff import sniff
from dlarun.measure.settings import Settings
from dlarun.measure.worker import call_in_worker
from dlarun.ports import Port
from dlarun.storage import StrPath

NO_MODEL = "There is no model to compare with. Give it with --onnx."
Sides = tuple[Sequence[Port], Sequence[Port]]


class Findings(NamedTuple):
    problems: Sequence[str] = ()
    notes: Sequence[str] = ()
    unchecked: str | None = None  # why the level could not tell
    backends: Sequence[dict[str, Any]] = ()


@dataclass
class Job:
    """One file under validation. The properties are for use once its structure has passed."""

    path: str
    kind: str
    onnx: StrPath | None
    shapes: Mapping[str, Sequence[int]]
    scales: Mapping[str, float] | None
    precision: str | None
    inputs: Any
    settings: Settings

    def resolve(self, onnx: StrPath | None, shapes: Mapping[str, Sequence[int]]) -> Bundle:
        options = {"shapes": shapes or None, "scales": self.scales, "precision": self.precision}
        return resolve(self.path, onnx, self.settings.backends, emulate=self.settings.emulate, **options)

    @cached_property
    def bundle(self) -> Bundle:
        """The file on its own, without `onnx`."""
        return self.resolve(None, self.shapes)

    @cached_property
    def loadable(self) -> Loadable:
        return read_loadable(map_file(self.path))

    @cached_property
    def ports(self) -> Sides:
        """The file's own inputs and outputs. Only TensorRT can tell an engine's."""
        if self.kind == "loadable":
            return as_ports(self.loadable.inputs), as_ports(self.loadable.outputs)
        if self.kind == "bundle":
            return self.bundle.inputs, self.bundle.outputs
        self.require_runnable(self.bundle, backend := self.bundle.backends[0])
        options = {**self.bundle.open_options, "backend": backend, "emulate": self.settings.emulate}
        return call_in_worker(_opened_ports, self.path, options)

    @cached_property
    def model_shapes(self) -> dict[str, Sequence[int]]:
        """The model's open dimensions take the file's sizes, so a build for batch 4 needs no --shape."""
        from dlarun.formats.onnx_model import describe_model

        assert self.onnx is not None
        if self.shapes:
            return dict(self.shapes)
        with naming(self.onnx):
            declared = {
                entry["name"]: entry["shape"] for entry in describe_model(map_file(self.onnx))["inputs"]
            }
        shapes: dict[str, Sequence[int]] = {}
        for name, built, _ in self.ports[0]:
            dims = declared.get(name) or ()
            is_open = [not isinstance(dim, int) or dim < 1 for dim in dims]
            if any(is_open) and len(dims) <= len(built):
                shapes[name] = [built[axis] if is_open[axis] else dim for axis, dim in enumerate(dims)]
        return shapes

    def require_runnable(self, bundle: Bundle, backend: str) -> None:
        """Raises Unavailable for a file that may be right, but is for another machine."""
        from dlarun.board.libraries import libraries

        machine, artifact = libraries(self.settings.emulate), bundle.describe(backend)
        machine.require(backend)
        try:
            machine.require_origin(backend, artifact.path.name, artifact.emulated)
        except FileError as error:
            raise Unavailable(str(error)) from error


def _opened_ports(path: str, options: Mapping[str, Any]) -> Sides:
    import dlarun

    with dlarun.open(path, **options) as runner:
        return runner.input_ports, runner.output_ports


def check_files(job: Job) -> Findings:
    try:
        if job.kind != "bundle":
            return _check_file(Path(job.path), job.kind)
        bundle = Bundle.load(job.path)
        bundle.verify()
        files = dict.fromkeys(map(bundle.artifact, bundle.backends))
        found = {file.name: _check_file(file, sniff(file)) for file in files}
    except FileError as error:
        return Findings([str(error)])
    return Findings([f"{name}: {problem}" for name, one in found.items() for problem in one.problems])


def _check_file(path: Path, kind: str) -> Findings:
    view = map_file(path)
    if kind == "loadable":
        loadable = read_loadable(view)
        return Findings(check_structure(loadable), stride_warnings(loadable))
    problems = check_engine(view)
    for index, embedded in enumerate(find_loadables(view)):
        problems += [f"loadable {index}: {problem}" for problem in check_structure(embedded.loadable)]
    product = read_engine(view).product
    return Findings(
        problems, [f"Beyond its header, its length and its loadables, only {product} can check it."]
    )


def check_interface(job: Job) -> Findings:
    from dlarun.model.load import input_ports, load_model, output_ports

    if job.kind != "bundle" and job.onnx is None:
        return Findings(unchecked=NO_MODEL)
    try:
        inputs, outputs = job.ports
    except (UsageError, Unavailable):
        raise
    except DlarunError as error:
        return Findings([str(error)])
    source = job.onnx or job.bundle.reference_model
    if source is None:
        return Findings(unchecked=NO_MODEL)
    model = load_model(source, job.model_shapes if job.onnx else None)
    wanted = input_ports(model), output_ports(model)
    if job.kind == "loadable":
        inputs = as_ports(job.loadable.inputs, wanted[0])
    problems = mismatches("input", inputs, wanted[0]) + mismatches("output", outputs, wanted[1])
    return Findings(problems + (_check_layouts(job.bundle) if job.kind == "bundle" else []))


def _check_layouts(bundle: Bundle) -> list[str]:
    """A bundle's loadable against the tensors that its manifest gives the DLA's part."""
    backend = next((name for name in bundle.backends if name in ("hybrid", "standalone")), None)
    if backend is None:
        return []
    artifact = bundle.describe(backend)
    loadable = read_loadable(map_file(artifact.path))
    try:
        match_layouts(loadable.inputs, artifact.inputs)
        match_layouts(loadable.outputs, artifact.outputs)
    except FileError as error:
        return [str(error)]
    return []
