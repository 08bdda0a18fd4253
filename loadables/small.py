"""Three small convolutions. The DLA has little to do, so the cost of submitting a task shows."""

import onnx

from dlarun.model.nets import stack


def model() -> onnx.ModelProto:
    return stack(64)
