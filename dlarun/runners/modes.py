"""The choices that `dlarun.open` offers. The first of each is the default."""

_CUDA = ("pinned", "pageable", "mapped", "managed", "device")

MEMORY_MODES = {
    "tensorrt": _CUDA,
    "hybrid": _CUDA,
    "standalone": ("cached", "uncached"),
    "gpu": _CUDA,
    "fallback": _CUDA,
}
WAITS = ("block", "spin")
FENCES = ("auto", "ordinary", "deterministic")
PARTS = ("whole", "dla")
