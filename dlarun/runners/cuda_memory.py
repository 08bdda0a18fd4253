"""The memory strategies of the CUDA backends."""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from dlarun.errors import Unavailable
from dlarun.native.cuda import Cuda
from dlarun.runners.blocks import Block

_DEVICE_MAP = 2  # CU_MEMHOSTALLOC_DEVICEMAP
_ATTACH_HOST, _ATTACH_SINGLE = 2, 4
SHARED_MODES = ("mapped", "managed")  # the CPU and the device use the same bytes, so nothing is copied


class CudaBuffer(NamedTuple):
    host: Block
    device: int


def _free(cuda: Cuda, function: str, address: int) -> None:
    """A block may be freed late and on any thread, so it holds the context for itself."""
    try:
        cuda.enter()
    finally:
        try:
            cuda.call(function, address)
        finally:
            cuda.release()


def _block(cuda: Cuda, stack: ExitStack, allocate: str, free: str, nbytes: int, flags: int) -> Block:
    cuda.retain()
    try:
        address = int(cuda.call(allocate, max(nbytes, 1), flags))
    except BaseException:
        cuda.release()
        raise
    block = Block(address, nbytes, partial(_free, cuda, free, address))
    stack.callback(block.close)
    return block


def pinned_block(cuda: Cuda, stack: ExitStack, nbytes: int, flags: int = 0) -> Block:
    return _block(cuda, stack, "cuMemHostAlloc", "cuMemFreeHost", nbytes, flags)


def device_memory(cuda: Cuda, stack: ExitStack, nbytes: int, stream: object) -> int:
    address = int(cuda.call("cuMemAlloc", max(nbytes, 1)))
    stack.callback(cuda.call, "cuMemFree", address)
    cuda.call("cuMemsetD8Async", address, 0, nbytes, stream)
    return address


def allocate(cuda: Cuda, stack: ExitStack, mode: str, nbytes: int, stream: object) -> CudaBuffer:
    if mode == "mapped":
        host = pinned_block(cuda, stack, nbytes, _DEVICE_MAP)
        device = int(cuda.call("cuMemHostGetDevicePointer", host.address, 0))
    elif mode == "managed":
        if not cuda.attribute("INTEGRATED"):
            raise Unavailable("Managed memory is for integrated GPUs; on this one it would page over PCIe.")
        # On Orin the CPU may not touch global managed memory while any stream is busy. Tie it to ours.
        host = _block(cuda, stack, "cuMemAllocManaged", "cuMemFree", nbytes, _ATTACH_HOST)
        device = host.address
        cuda.call("cuStreamAttachMemAsync", stream, device, 0, _ATTACH_SINGLE)
        cuda.call("cuStreamSynchronize", stream)
    else:
        device = device_memory(cuda, stack, nbytes, stream)
        if mode == "pageable":
            owner = [np.empty(nbytes, np.uint8)]
            host = Block(owner[0].ctypes.data, nbytes, owner.clear)
            stack.callback(host.close)
        else:
            host = pinned_block(cuda, stack, nbytes)
    host.array.fill(0)
    return CudaBuffer(host, device)
