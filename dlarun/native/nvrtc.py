"""Compiles CUDA source with NVRTC."""

from typing import Any

from dlarun.errors import DeviceError, Unavailable


def compile_cubin(source: str, architecture: int) -> bytes:
    """Machine code for one compute capability, such as 87. Unlike PTX, it needs no compiler in the driver."""
    try:
        from cuda.bindings import nvrtc

        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(
            "Converting on the GPU needs NVRTC, which did not load. On a Jetson run "
            f"`sudo apt install nvidia-cuda`; elsewhere `pip install 'cuda-bindings[all]'`. ({error})"
        ) from error
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            reason = log.rstrip(b"\0").decode(errors="replace").strip()
            raise DeviceError(
                f"NVRTC could not compile for sm_{architecture}: {reason} "
                "Check that NVRTC is as new as this GPU.",
                "nvrtcCompileProgram",
                int(status),
            )
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_content: Any) -> bytes:
    content = bytearray(_checked(get_size(program)))
    _checked(get_content(program, content))
    return bytes(content)


def _checked(results: tuple[Any, ...]) -> Any:
    status = results[0]
    if status:
        raise DeviceError(f"NVRTC failed with {status.name}. Run `dlarun doctor`.", "nvrtc", int(status))
    return results[-1]
