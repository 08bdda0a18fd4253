"""The trtexec command that builds the same artifact, run from inside the bundle."""

import shlex
from collections.abc import Sequence

from dlarun.builder.recipe import Job

_TYPES = {"float16": "fp16", "int8": "int8"}
_POOLS = {"DLA_MANAGED_SRAM": "dlaSRAM", "DLA_LOCAL_DRAM": "dlaLocalDRAM", "DLA_GLOBAL_DRAM": "dlaGlobalDRAM"}


def command(
    job: Job, typed: bool, model: str, target: str, cache: str | None, sides: Sequence[Sequence[str]]
) -> str:
    """`typed` is true where the model carries the precision. `sides` are the input and the output names."""
    words = ["trtexec", f"--onnx={model}", f"--saveEngine={target}", "--useDLACore=0"]
    if job.kind == "loadable":
        words.append("--buildDLAStandalone")
    words.append("--adjustForDLA" if typed else "--fp16")
    if job.scales and not typed:
        words += ["--int8", f"--calib={cache}"]
        if job.fp16_layers:
            pinned = ",".join(f"{name}:fp16" for name in job.fp16_layers)
            words += ["--precisionConstraints=prefer", f"--layerPrecisions={pinned}"]
    for flag, names in zip(("--inputIOFormats", "--outputIOFormats"), sides, strict=True):
        formats = (job.io[name] for name in names)
        words.append(
            f"{flag}={','.join(form if typed else f'{_TYPES[dtype]}:{form}' for dtype, form in formats)}"
        )
    words.append(
        "--memPoolSize=" + ",".join(f"{_POOLS[pool]}:{size / 2**20:.12g}" for pool, size in job.pools.items())
    )
    if job.sparse:
        words.append("--sparsity=enable")
    return shlex.join([*words, "--profilingVerbosity=detailed", "--skipInference"])
