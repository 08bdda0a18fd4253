"""Whether flushed, cached NvSci buffers really agree with the DLA. NVIDIA's samples never use them."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from dlarun.layout import Layout, code_cache
from dlarun.ports import Array
from dlarun.runners.backend import Backend, Slot


def _pattern(layout: Layout, step: int) -> Array:
    values = np.resize((np.arange(251) * step % 251 - 50 * step % 125).astype(np.int8), layout.shape)
    return values if layout.dtype == "int8" else values.astype(np.float32) / 128


def _answers(backend: Backend, slot: Slot) -> list[list[bytes]]:
    """Reading each answer also leaves it in the CPU's cache, where it could hide the next."""
    answers = []
    for step in (3, 7):
        for name, layout in backend.inputs.items():
            layout.pack(_pattern(layout, step), out=slot.inputs[name].array)
        slot.run()
        answers.append(
            [one.unpack(slot.outputs[name].array).tobytes() for name, one in backend.outputs.items()]
        )
    return answers


def cache_is_coherent(
    backend: Backend, make_slot: Callable[[ExitStack, bool], Slot], stack_name: str
) -> bool | None:
    """None if this model's outputs cannot tell. A pass is remembered for the board and its software."""
    key = f"cached NvSci buffers are coherent on {stack_name}"
    if code_cache.load(key):
        return True
    answers = []
    for cached in (False, True):
        with ExitStack() as stack:
            slot = make_slot(stack, cached)
            try:
                answers.append(_answers(backend, slot))
            finally:
                if not slot.settle():  # the DLA may still write to these buffers
                    stack.pop_all()
                    backend.stack.pop_all()
    if answers[0] != answers[1]:
        return False
    if answers[0][0] == answers[0][1]:
        return None
    code_cache.store(key, b"yes")
    return True
