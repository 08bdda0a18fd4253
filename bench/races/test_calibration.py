"""Calibration streams: its memory must not grow with the number of images.

The peer is ONNX Runtime's calibrator with a histogram method, which is what a clipped range needs.
"""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from dlarun.model.nets import resnet50

SIZE = 96
PROGRAM = """
import json, sys, time
from pathlib import Path
from dlarun.model.load import input_ports, load_model
from dlarun.model.preprocess import Preprocess

tool, path, folder = sys.argv[1:]
model = load_model(path)
if tool == "dlarun":
    from dlarun.model.quantize import quantize
    start = time.process_time()
    quantize(model, folder, "imagenet")
else:
    from onnxruntime.quantization import CalibrationMethod, create_calibrator
    (port,), recipe = input_ports(model), Preprocess.parse("imagenet")
    frames = ({port.name: recipe.load(image, port)} for image in sorted(Path(folder).iterdir()))
    start = time.process_time()
    calibrator = create_calibrator(
        path, augmented_model_path=path + ".augmented", calibrate_method=CalibrationMethod.Percentile
    )
    calibrator.collect_data(type("Reader", (), {"get_next": lambda self: next(frames, None)})())
    calibrator.compute_data()
peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(json.dumps({"cpu_s": time.process_time() - start, "peak_mib": peak_kib / 1024}))
"""


@pytest.fixture(scope="module")
def calibrate(tmp_path_factory):
    """Calibrates ResNet-50 on that many JPEG files, in a fresh process."""
    path = tmp_path_factory.mktemp("model") / "resnet50.onnx"
    onnx.save(resnet50(size=SIZE), path)

    def measure(tool, count):
        folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
        for index in range(count):
            tiles = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
            tiles.resize((320, 240)).save(folder / f"{index:04}.jpg")
        command = [sys.executable, "-c", PROGRAM, tool, str(path), str(folder)]
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])

    return measure


def test_calibration_memory(calibrate, figures):
    cases = [("dlarun", 20), ("dlarun", 100), ("dlarun", 1000), ("onnxruntime", 20), ("onnxruntime", 100)]
    results = {case: calibrate(*case) for case in cases}
    for (tool, count), numbers in results.items():
        figures(f"{tool}, {count} images", **numbers)
    assert results["dlarun", 1000]["peak_mib"] < 1.05 * results["dlarun", 20]["peak_mib"]
