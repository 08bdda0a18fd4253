"""Whatever the rewrites and the split make of a model, `infer` keeps its names, shapes, types and answers."""

import onnx
import pytest
from onnx import helper

import dlarun
from dlarun.model.nets import Net
from tests.model.graphs import assert_close, noise, one, run


def half_classifier():
    def build(net, x):
        return net.linear(net.op("Flatten", net.op("GlobalAveragePool", net.conv(x, 16, 3))), 5)

    return one(build, dtype="float16")


def half_with_a_remainder():
    return one(lambda net, x: net.op("Erf", net.conv(net.op("Softplus", x), 4, 3)), dtype="float16")


def camera():
    net = Net()
    x = net.op("Cast", net.input("frame", (1, 12, 12, 3), "uint8"), to=1)
    x = net.op("Div", net.op("Transpose", x, perm=[0, 3, 1, 2]), net.constant(255.0))
    net.channels[x] = 3
    scores = net.conv(x, 4, 3)
    return net.finish({"scores": scores, "size": net.op("Shape", scores)})


def perceptron():
    return one(lambda net, x: net.op("Softmax", net.linear(net.op("Relu", net.linear(x, 16)), 4)), (3, 20))


def idle_ports():
    net = Net()
    x = net.input("x", (1, 4, 6, 6))
    net.input("unused", (1, 3), "int64")
    y = net.conv(x, 4)
    return net.finish({"y": y, "again": net.op("Identity", y), "x": x})


def branch():
    def build(net, x):
        y = net.conv(x, 4)
        result = helper.make_tensor_value_info("inner", 1, (1, 4, 12, 12))
        body = helper.make_graph([helper.make_node("Neg", [y], ["inner"])], "body", [], [result])
        test = net.op("Greater", net.op("ReduceSum", x, keepdims=0), net.constant(0.0))
        return net.op("If", test, then_branch=body, else_branch=body)

    return one(build)


@pytest.mark.parametrize(
    "make", [half_classifier, half_with_a_remainder, camera, perceptron, idle_ports, branch]
)
def test_the_interface_survives(make, tmp_path):
    model = make()
    onnx.save(model, tmp_path / "model.onnx")
    feeds = noise(model)
    with dlarun.open(dlarun.build(tmp_path / "model.onnx", backends=["hybrid"]), "hybrid") as runner:
        actual = runner.infer(feeds)
    expected = run(model, feeds)
    assert {n: (x.shape, x.dtype) for n, x in actual.items()} == {
        n: (x.shape, x.dtype) for n, x in expected.items()
    }
    assert_close(actual, expected, 1e-2)
