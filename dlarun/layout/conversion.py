"""What one kernel does, and the numbers that it takes at run time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dlarun.layout.geometry import Geometry
from dlarun.ports import Array

KERNEL_TYPES = ("float32", "float16", "int8")
MAX_IMAGE_CHANNELS = 4
# Positions in the float32 array that `factors` makes.
SCALE, MEANS, GAINS = 0, 1, 1 + MAX_IMAGE_CHANNELS

# Takes the factors, the device buffer and the host array.
Kernel = Callable[[Array, Array, Array], None]


class Conversion(NamedTuple):
    """A move between a C-order `host` array and a `device` buffer; both are NumPy type names.

    The host array is NCHW. With `image`, it is NHWC uint8, and channel c comes from its channel image[c].
    """

    packs: bool
    geometry: Geometry
    host: str
    device: str
    image: tuple[int, ...] = ()

    @property
    def plain_copy(self) -> bool:
        return self.host == self.device and self.geometry.dense

    @property
    def has_kernel(self) -> bool:
        """Other types, such as a GPU engine's integers, are left to NumPy."""
        known = self.device in KERNEL_TYPES and (self.host in KERNEL_TYPES or bool(self.image))
        return known and self.geometry.elements > 0

    def merged(self) -> "Conversion":
        """The same conversion with the longest runs. Shapes that come to the same share a kernel."""
        geometry = self.geometry
        return self._replace(geometry=geometry.merged_rows() if self.image else geometry.merged())


def factors(scale: float | None) -> Array:
    """The INT8 scale, then room for an image's means and gains. Raw INT8 has a scale of 1."""
    values = np.ones(GAINS + MAX_IMAGE_CHANNELS, np.float32)
    values[SCALE] = scale or 1
    return values
