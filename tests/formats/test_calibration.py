import math

import pytest

from dlarun.errors import FileError, UsageError
from dlarun.formats.calibration import format_cache, read_cache
from tests.formats import made


def read(tmp_path, text):
    (tmp_path / "cache").write_text(text)
    return read_cache(tmp_path / "cache")


def test_scales_are_float32_bits_and_names_may_hold_colons(tmp_path):
    cache = read(tmp_path, made.CALIBRATION + "\ndead: 0\nhuge: 7F800000\n\0")
    assert cache.scales == {
        "images": pytest.approx(0.00787209),
        "onnx::Conv_1": 1,
        "dead": 0,
        "huge": math.inf,
    }


@pytest.mark.parametrize(
    ("version", "number"), [((8, 6, 12), 8612), ((10, 3, 0), 100300), ((10, 10, 1), 101001)]
)
def test_the_header_holds_the_release(tmp_path, version, number):
    cache = read(tmp_path, format_cache({"x": 0.25}, version))
    assert cache.header == f"TRT-{number}-EntropyCalibration2"
    assert (cache.tensorrt_version, cache.scales) == (version, {"x": 0.25})


def test_real_caches_are_written_back_as_they_were(samples):
    for name in ("trt5.1-resnet50", "trt8.6-mtmi-seg", "trt8.6-yolov5-qat2ptq"):
        path = samples / f"calib/{name}.cache"
        cache = read_cache(path)
        assert format_cache(cache.scales, cache.tensorrt_version).split() == path.read_text().split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (made.CALIBRATION + "x: 0.5\n", r"line 4.*'x: 0\.5'"),
        (made.CALIBRATION + "3c00f9f4\n", "line 4"),
        (made.CALIBRATION[:-4], "line 3.*cut short"),
        ("x: 3c00f9f4\n", "not a calibration cache"),
    ],
)
def test_bad_lines_are_named(tmp_path, text, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, text)


def test_a_name_cannot_add_a_line():
    with pytest.raises(UsageError):
        format_cache({"a: 0\nb": 1.0}, (10, 3))
