"""Writes named arrays as an .npz archive."""

import io
import zipfile
from collections.abc import Mapping

import numpy as np

from dlarun.ports import Array


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """numpy.savez would take an array named "file" for its own argument, and stamps the time."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array)
    return buffer.getvalue()
