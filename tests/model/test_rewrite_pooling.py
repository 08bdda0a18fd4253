import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.model.graphs import fitted, one, ops, rewritten, verdicts

SIZES = st.one_of(st.integers(1, 70), st.sampled_from([97, 112, 121, 127, 169, 211, 224, 257]))


@settings(max_examples=60)
@given(SIZES, SIZES, st.sampled_from(["GlobalAveragePool", "GlobalMaxPool"]))
def test_global_pools_of_any_size(rows, columns, op):
    fitted(one(lambda net, x: net.op(op, net.op("Tanh", x)), (2, 3, rows, columns)))


def test_resnets_pool_stays_one_layer_under_its_name():
    model = fitted(one(lambda net, x: net.op("GlobalAveragePool", x), (1, 8, 7, 7)))
    assert [(node.op_type, node.name) for node in model.graph.node] == [("AveragePool", "globalaveragepool")]


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax"])
@pytest.mark.parametrize("axes", [[2, 3], [-1, -2], [2], [3]])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_reductions_over_height_and_width(op, axes, keepdims):
    fitted(one(lambda net, x: net.op(op, x, axes=axes, keepdims=keepdims), (1, 4, 13, 20)))


def test_other_reductions():
    fitted(one(lambda net, x: net.op("ReduceMean", x, axes=[1])))
    fitted(one(lambda net, x: net.op("ReduceSum", x, net.constant([2, 3]))))
    fitted(one(lambda net, x: net.op("ReduceMean", net.op("Reshape", x, net.constant([1, 8, -1])), axes=[2])))
    fitted(one(lambda net, x: net.op("ReduceMean", x, net.constant([2, 3])), opset=20))


@st.composite
def windows(draw):
    kernel = draw(st.integers(1, 32))
    stride = draw(st.sampled_from([1, 2, 3, 8, 16, kernel]))
    pads = draw(st.sampled_from([(0, 0), (kernel // 2,) * 2, (0, kernel // 2), (kernel - 1, kernel // 3)]))
    assume(stride not in (17, 19, 23, 29, 31))
    return kernel, stride, *pads, kernel + draw(st.integers(0, 40))


@settings(max_examples=150)
@given(windows(), windows(), st.sampled_from(["max", "inclusive", "exclusive"]), st.booleans())
def test_wide_padded_and_ceiled_pools(rows, columns, kind, ceil):
    ceil = ceil and kind != "inclusive"  # releases of ONNX Runtime disagree on that
    for kernel, stride, before, after, size in (rows, columns):  # no window may hold only padding
        assume(not ceil or -((kernel - size - before - after) // stride) * stride < size + before)
    kernels, strides, before, after, sizes = zip(rows, columns, strict=True)
    attributes = {"kernel_shape": kernels, "strides": strides, "pads": before + after, "ceil_mode": int(ceil)}
    if kind != "max":
        attributes["count_include_pad"] = int(kind == "inclusive")
    op = "MaxPool" if kind == "max" else "AveragePool"
    fitted(one(lambda net, x: net.op(op, net.op("Tanh", x), **attributes), (1, 2, *sizes)))


@pytest.mark.parametrize(("kernel", "count"), [(9, 2), (13, 2), (21, 3), (61, 9)])
def test_spatial_pyramid_pools_become_short_chains(kernel, count):
    model = fitted(one(lambda net, x: net.pool(x, "Max", kernel, 1, kernel // 2), (1, 4, 20, 20)))
    assert ops(model) == ["MaxPool"] * count


@pytest.mark.parametrize("kind", ["Max", "Average"])
@pytest.mark.parametrize(("kernel", "size"), [(17, 34), (37, 111), (49, 98), (64, 64), (41, 50), (17, 40)])
def test_large_tiles(kind, kernel, size):
    model = rewritten(one(lambda net, x: net.pool(x, kind, kernel, kernel), (1, 3, size, size)))
    assert "no" not in verdicts(model)
