"""A narrow ResNet-18. Its head is a pool and a 1x1 convolution, so the logits stay at rank 4."""

import onnx

from dlarun.model.nets import Net


def model() -> onnx.ModelProto:
    net = Net("resnet", seed=1)
    x = net.conv(net.input("image", (1, 3, 96, 96)), 16, 7, 2, activation="Relu")
    x = net.pool(x, "Max", 3, 2, 1)
    for width in (16, 32, 64, 128):
        for stride in (1 if width == 16 else 2, 1):
            y = net.conv(x, width, 3, stride, activation="Relu")
            x = net.residual(x, net.conv(y, width, 3, gain=0.5), stride)
    return net.finish({"logits": net.conv(net.pool(x, "Average", 3), 100)})
