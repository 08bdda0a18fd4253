"""The floor: an inference loop on the libraries themselves, with no checks and no abstraction."""

import ctypes

import numpy as np
from cuda.bindings import driver as cu


def _ok(result):
    assert not result[0], result[0]
    return result[-1]


class BareLoop:
    """One FP16 input and output in pinned memory, with the copies and the engine in one CUDA graph."""

    def __init__(self, trt, plan):
        self.logger = trt.Logger(trt.Logger.ERROR)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(plan)
        self.context = self.engine.create_execution_context()
        self.stream = stream = _ok(cu.cuStreamCreate(1))
        (self.input, source), (self.output, target) = map(self._bind, range(2))
        self.context.execute_async_v3(int(stream))
        _ok(cu.cuStreamSynchronize(stream))
        _ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        _ok(cu.cuMemcpyHtoDAsync(source, self.input.ctypes.data, self.input.nbytes, stream))
        self.context.execute_async_v3(int(stream))
        _ok(cu.cuMemcpyDtoHAsync(self.output.ctypes.data, target, self.output.nbytes, stream))
        self.graph = _ok(cu.cuGraphInstantiate(_ok(cu.cuStreamEndCapture(stream)), 0))

    def _bind(self, index):
        name = self.engine.get_tensor_name(index)
        shape = tuple(self.engine.get_tensor_shape(name))
        nbytes = 2 * int(np.prod(shape))
        host = (ctypes.c_uint8 * nbytes).from_address(int(_ok(cu.cuMemHostAlloc(nbytes, 0))))
        device = _ok(cu.cuMemAlloc(nbytes))
        self.context.set_tensor_address(name, int(device))
        return np.ndarray(shape, np.float16, host), device

    def run(self):
        cu.cuGraphLaunch(self.graph, self.stream)
        cu.cuStreamSynchronize(self.stream)
