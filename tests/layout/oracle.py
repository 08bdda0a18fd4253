"""The formats' index formulas and number rules, written apart from the code under test."""

import numpy as np

PAIRS = [
    ("dla_linear", "float16"),
    ("dla_linear", "int8"),
    ("dla_hwc4", "float16"),
    ("dla_hwc4", "int8"),
    ("chw16", "float16"),
    ("chw32", "int8"),
]


def up(value, multiple):
    return (value + multiple - 1) // multiple * multiple


def positions(layout, reported=False):
    """The element index in the buffer of every (n, c, h, w)."""
    e = np.dtype(layout.dtype).itemsize
    if layout.format == "linear":
        return np.arange(np.prod(layout.shape, dtype=int)).reshape(layout.shape)
    N, C, H, W = layout.shape
    n, c, h, w = np.indices(layout.shape)
    k = {"dla_linear": 1, "dla_hwc4": 1 if C == 1 else 4, "chw16": 16, "chw32": 32}[layout.format]
    if reported:
        batch, surface, row = layout.strides
        return (n * batch + c // k * surface + h * row) // e + w * k + c % k
    if layout.format == "dla_linear":
        return np.ravel_multi_index((n, c, h, w), (N, C, H, up(W, 64 // e)))
    if layout.format == "dla_hwc4":
        return np.ravel_multi_index((n, h, w, c), (N, H, up(W, layout.row_alignment // (k * e)), k))
    return np.ravel_multi_index((n, c // k, h, w, c % k), (N, up(C, k) // k, H, W, k))


def converted(values, dtype, scale):
    if values.dtype == dtype:
        return values
    scale = np.float32(scale or 1)
    with np.errstate(all="ignore"):
        real = values.astype(np.float32)
        if values.dtype == np.int8:
            real = real * scale
        if dtype == "int8":
            return np.where(np.isnan(real), 0, np.clip(np.rint(real / scale), -128, 127)).astype(np.int8)
        result = real.astype(dtype)
    nan, bits = np.isnan(real), real.view(np.uint32)
    if dtype == "float16":
        result.view(np.uint16)[nan] = (bits >> 16 & 0x8000 | 0x7E00 | bits >> 13 & 0x3FF)[nan]
    else:
        result.view(np.uint32)[nan] |= 0x400000
    return result


def packed(layout, x, reported=False):
    buffer = np.zeros(layout.nbytes, np.uint8)
    buffer.view(layout.dtype)[positions(layout, reported)] = converted(x, layout.dtype, layout.scale)
    return buffer


def unpacked(layout, buffer, dtype, reported=False):
    return converted(buffer.view(layout.dtype)[positions(layout, reported)], dtype, layout.scale)


def normalized(frames, mean, gain):
    """NHWC uint8 frames as the NCHW floats that they stand for."""
    return ((frames.astype(np.float32) - np.float32(mean)) * np.float32(gain)).transpose(0, 3, 1, 2).copy()


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def sample(shape, dtype, seed=0):
    """Ordinary values, with one in eight a random bit pattern: huge, tiny, NaN."""
    rng = np.random.default_rng(seed)
    wild = noise(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize, seed).view(dtype).reshape(shape)
    if dtype == "int8":
        return wild
    return np.where(rng.random(shape) < 0.125, wild, rng.normal(size=shape).astype(dtype))


def assert_same_bytes(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.reshape(-1).view(np.uint8), expected.reshape(-1).view(np.uint8))
