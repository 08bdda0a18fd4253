"""A YOLO-like detector that ends before its decode step, with boxes and class scores at three scales."""

import onnx

from dlarun.model.nets import Net

CLASSES = 20


def model() -> onnx.ModelProto:
    net = Net("detector", seed=2)

    def conv(x: str, channels: int, kernel: int = 1, stride: int = 1) -> str:
        return net.conv(x, channels, kernel, stride, activation="SiLU", gain=1.1)

    def stage(x: str, channels: int) -> str:
        """Halves the resolution. Two half-width convolutions stand in for the usual channel split."""
        x = conv(x, channels, 3, 2)
        kept, worked = conv(x, channels // 2), conv(x, channels // 2)
        return conv(net.concat(kept, net.op("Add", worked, conv(worked, channels // 2, 3))), channels)

    x = conv(conv(net.input("image", (1, 3, 128, 128)), 8, 3, 2), 16, 3, 2)
    fine = stage(x, 32)
    middle = stage(fine, 48)
    coarse = stage(middle, 64)
    coarse = conv(net.concat(coarse, net.pool(coarse, "Max", 3, 1, 1)), 64)
    middle = conv(net.concat(net.upsample(coarse), middle), 48)
    fine = conv(net.concat(net.upsample(middle), fine), 32)

    outputs = {}
    for stride, features in ((8, fine), (16, middle), (32, coarse)):
        features = conv(features, 32, 3)
        outputs[f"boxes{stride}"] = net.conv(features, 4)
        outputs[f"scores{stride}"] = net.op("Sigmoid", net.conv(features, CLASSES, gain=0.5))
    return net.finish(outputs)
