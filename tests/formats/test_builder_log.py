import pytest

from dlarun.formats.builder_log import refusals

SWITCHED = "Layer '{}' ({}): Unsupported on DLA. Switching this layer's device type to GPU."
CONCAT = "DLA only supports concatenation on the C dimension."
RESHAPE = "This version of DLA does not support reshape layers directly connected to Slice or Concat"
CASES = {
    "a reason belongs to one layer": (
        [
            f"/a/cat: {CONCAT}",
            SWITCHED.format("/a/cat", "CONCATENATION"),
            SWITCHED.format("it's", "CONSTANT"),
        ],
        {"/a/cat": CONCAT, "it's": "This CONSTANT layer is unsupported on DLA."},
    ),
    "another layer's reason is not borrowed": (
        [f"other: {CONCAT}", "Calibrator is not being used.", SWITCHED.format("view", "SHUFFLE")],
        {"view": "This SHUFFLE layer is unsupported on DLA."},
    ),
    "subgraph validation": (
        [
            RESHAPE,
            "Validation failed for DLA layer: /m.0/Reshape. Switching to GPU fallback.",
            "Splitting DLA subgraph at: /m.0/Reshape because DLA validation failed for this layer.",
        ],
        {"/m.0/Reshape": RESHAPE},
    ),
    "no fallback": (
        [
            "conv: kernel too large",
            "Error Code 2: Internal Error (Assertion allowGPUFallback failed. "
            "Layer 'conv' is not supported on DLA but GPU fallback is not enabled.)",
            "checkDLASupport: [8] DLA validation failed for layer: conv",
        ],
        {"conv": "kernel too large"},
    ),
    "older releases": (
        [
            "DLA only supports FP16 and Int8 precision type. "
            "Switching (Unnamed Layer* 2) [Gather] device type to GPU.",
            "DLA Layer a b does not support dynamic shapes in any dimension.",
            "Default DLA is enabled but layer a b is not supported on DLA, falling back to GPU.",
            "DLA supports only 16 subgraphs per DLA core. Switching to GPU for layer c",
        ],
        {
            "(Unnamed Layer* 2) [Gather]": "DLA only supports FP16 and Int8 precision type.",
            "a b": "DLA Layer a b does not support dynamic shapes in any dimension.",
            "c": "DLA supports only 16 subgraphs per DLA core.",
        },
    ),
    "a clean build": (["---------- Layers Running on DLA ----------", "No layer is running on GPU"], {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "[W] ",
        "WARNING: ",
        "[WARNING] ",
        "WARNING: [TRT]: ",
        "[01/02/2026-03:04:05] [TRT] [W] ",
        "[1] [E] [TRT] ",
    ],
)
def test_refusals(case, prefix):
    messages, expected = CASES[case]
    assert refusals("".join(f"{prefix}{message}\r\n" for message in messages)) == expected
