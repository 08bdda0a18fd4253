"""The CUDA driver API. Only calls that CUDA 12.2 has are made, since that is JetPack 6.0's driver."""

from typing import Any

from dlarun.errors import DeviceError

_ADVICE = {
    2: "Free some memory, or close other runners.",
    911: "The DLA reported a fault, which is fatal to a process: restart it, and see `dmesg`.",
}


class Cuda:
    """Checks statuses for `driver`, which is `cuda.bindings.driver` or the emulator's stand-in."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver
        self.device: Any = None
        self.context: Any = None

    def error(self, call: str, status: Any) -> DeviceError:
        advice = _ADVICE.get(int(status), "Run `dlarun doctor` to check this machine.")
        return DeviceError(f"{call} failed with {status.name} ({int(status)}). {advice}", call, int(status))

    def call(self, name: str, *arguments: object) -> Any:
        """Returns what follows the status: None, one value, or a tuple of several."""
        status, *results = getattr(self.driver, name)(*arguments)
        if status:
            raise self.error(name, status)
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def start(self) -> None:
        """Load the driver. This makes no context."""
        self.call("cuInit", 0)
        self.device = self.call("cuDeviceGet", 0)

    def retain(self) -> None:
        """Make the primary context current. TensorRT, cuDLA, PyTorch and CuPy all share it."""
        if self.device is None:
            self.start()
        self.context = self.call("cuDevicePrimaryCtxRetain", self.device)
        try:
            self.enter()
        except DeviceError:
            self.release()
            raise

    def enter(self) -> None:
        """Make the retained context current on this thread."""
        self.call("cuCtxSetCurrent", self.context)

    def release(self) -> None:
        self.call("cuDevicePrimaryCtxRelease", self.device)

    def attribute(self, name: str) -> int:
        """A device attribute by its short name, such as "INTEGRATED"."""
        which = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", which, self.device))

    def device_name(self) -> str:
        name: bytes = self.call("cuDeviceGetName", 128, self.device)
        return name.partition(b"\0")[0].decode()
