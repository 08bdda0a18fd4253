"""A bundle as release 0.1.0 saved it: split, in INT8, for every backend. Never build it again."""

import subprocess
from pathlib import Path

import pytest

import dlarun
from dlarun.ports import BACKENDS
from tests.support import assert_close, emulate, reference

pytestmark = pytest.mark.usefixtures("machine")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    emulate(monkeypatch, tensorrt="10.3")  # an engine runs only on the release that built it
    subprocess.run(["tar", "-xf", Path(__file__).with_name("bundle-v1.tar.xz")], cwd=tmp_path, check=True)
    return dlarun.Bundle.load(tmp_path / "stored.dla")


def test_format_1_opens_whole_and_runs(stored):
    stored.verify()
    assert list(stored.stages) == ["pre", "dla", "post"] and stored.scales and stored.placement
    feeds = stored.validation_inputs()[0]
    for backend in BACKENDS:
        with dlarun.open(stored, backend) as runner:
            assert_close(runner.infer(feeds), reference(stored.reference_model, feeds), 0.08)
    assert dlarun.inspect(stored)["kind"] == "bundle"


def test_format_1_is_rebuilt_with_its_own_scales(stored, tmp_path):
    rebuilt = dlarun.build(stored, out=tmp_path / "rebuilt")
    assert rebuilt.backends == stored.backends and rebuilt.scales == stored.scales
