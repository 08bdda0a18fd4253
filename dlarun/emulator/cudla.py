"""cuDLA's entry points, as strict as its documentation."""

import ctypes
import sys

from dlarun.emulator import cudla_tasks
from dlarun.emulator.abi import CLibrary, export, read, require, write
from dlarun.emulator.bridge import memory_kind
from dlarun.emulator.cudla_state import (
    CUDA,
    INVALID_ADDRESS,
    INVALID_ATTRIBUTE,
    INVALID_DEVICE,
    INVALID_MODULE,
    INVALID_PARAM,
    MEMORY_REGISTERED,
    NVSCI,
    UMD,
    UNSUPPORTED,
    Device,
    Module,
    Registration,
)
from dlarun.emulator.machine import Machine, Status, panic
from dlarun.emulator.nvsci import AttributeList
from dlarun.emulator.nvscibuf import BufferObject
from dlarun.emulator.nvscisync import PERMISSION, SIGNAL, WAIT, SyncObject
from dlarun.emulator.program import Program
from dlarun.errors import DeviceError, DlarunError
from dlarun.formats.loadable import read_loadable
from dlarun.formats.tensor import EMULATOR_BLOB

_HANDLES_PER_CORE = 16


class Cudla(CLibrary):
    PREFIX = "cudla"
    UNKNOWN_ERROR = 0x7FFFFFFF
    INJECTED_ERROR = 5

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._translate = self.c_function("etiTranslateStats", self._translate_statistics, "PPIIIP")
        self._export_table = (ctypes.c_uint64 * 2)(self._translate.address, 0)

    def _device(self, handle: int) -> Device:
        device = self.machine.find(handle, Device)
        if device is None:
            raise Status(INVALID_DEVICE)
        return device

    def _module(self, handle: int) -> Module:
        module = self.machine.find(handle, Module)
        if module is None:
            raise Status(INVALID_MODULE)
        return module

    def _report_fault(self, device: Device) -> None:
        """Most calls pass on an earlier task's fault."""
        error = device.error
        if error and not self.settings.sticky_errors:
            device.error = 0
        require(not error, error)

    def _idle(self, device: Device, action: str) -> None:
        if device.in_flight():
            panic(f"cuDLA was asked to {action} with a task in flight")

    def _register(self, out: int, registration: Registration) -> None:
        require(out, INVALID_PARAM)
        known = (one for one in self.machine.every(Registration) if one.device is registration.device)
        require(all(one.target != registration.target for one in known), MEMORY_REGISTERED)
        write(out, "Q", self.machine.register(registration))

    def _importer(self, handle: int, description: int) -> Device:
        device = self._device(handle)
        require(device.timeline, UNSUPPORTED)
        require(description, INVALID_PARAM)
        return device

    @export("P")
    def get_version(self, out: int) -> None:
        require(out, INVALID_PARAM)
        write(out, "Q", 1_004_000)

    @export("P")
    def device_get_count(self, out: int) -> None:
        require(out, INVALID_PARAM)
        write(out, "Q", self.settings.cores)

    @export("QPI")
    def create_device(self, core: int, out: int, flags: int) -> None:
        require(out and core < self.settings.cores and flags in (0, 1), INVALID_PARAM)
        handles = sum(device.core == core for device in self.machine.every(Device))
        require(handles < _HANDLES_PER_CORE, self.settings.handle_limit_status)
        if not flags:
            status, context = self.machine.cuda.driver.cuCtxGetCurrent()
            require(not status and int(context), CUDA)
        write(out, "Q", self.machine.register(Device(core, standalone=bool(flags))))

    @export("P")
    def destroy_device(self, handle: int) -> None:
        device = self._device(handle)
        self._idle(device, "destroy a device")
        if device.timeline:
            device.timeline.close()
        self.machine.forget(handle)
        self._report_fault(device)

    @export("PIP")
    def device_get_attribute(self, handle: int, which: int, out: int) -> None:
        self._device(handle)
        require(out, INVALID_PARAM)
        require(which in (0, 1), INVALID_ATTRIBUTE)
        write(out, *(("I", 2 if self.settings.soc == "orin" else 1) if which else ("B", 0)))

    @export("PI")
    def set_task_timeout_in_ms(self, handle: int, milliseconds: int) -> None:
        require(1 <= milliseconds <= 1_000_000, INVALID_PARAM)
        self._device(handle).timeout_s = milliseconds / 1000

    @export("PPQPI")
    def module_load_from_memory(self, handle: int, address: int, size: int, out: int, flags: int) -> None:
        device = self._device(handle)
        require(address and size and out and not flags, INVALID_PARAM)
        require(not device.used, UNSUPPORTED)
        content = ctypes.string_at(address, size)
        try:
            loadable = read_loadable(content)
            encoded = loadable.blob(EMULATOR_BLOB)
            if encoded is None:
                print(
                    "dlarun emulator: cannot execute a loadable that was built for silicon", file=sys.stderr
                )
                raise Status(UMD)
            module = Module(self.machine, device, Program(encoded), loadable.inputs, loadable.outputs)
        except DlarunError as error:
            raise Status(CUDA if isinstance(error, DeviceError) else UMD) from None
        module.source = (address, content[:64])
        device.module, device.used = module, True
        write(out, "Q", self.machine.register(module))

    @export("PIP")
    def module_get_attributes(self, handle: int, which: int, attribute: int) -> None:
        module = self._module(handle)
        require(attribute, INVALID_PARAM)
        require(which < 6, INVALID_ATTRIBUTE)
        tensors = module.statistics if which > 3 else module.outputs if which % 2 else module.inputs
        if which in (0, 1, 4):
            write(attribute, "I", len(tensors))
            return
        (array,) = read(attribute, "Q")
        require(array, INVALID_PARAM)
        for index, t in enumerate(tensors):
            codes = (t.data_format, t.data_type, t.data_category, t.pixel_format, t.pixel_mapping)
            write(array + 168 * index, "80s8x5Q5B3x8I", t.name.encode(), t.size, *t.shape, *codes, *t.strides)

    @export("PI")
    def module_unload(self, handle: int, flags: int) -> None:
        module = self._module(handle)
        require(not flags, INVALID_PARAM)
        self._idle(module.device, "unload a module")
        if module.bridge:
            module.bridge.close()
        module.device.module = module.bridge = None
        self.machine.forget(handle)
        self._report_fault(module.device)

    @export("PPQPI")
    def mem_register(self, handle: int, pointer: int, size: int, out: int, flags: int) -> None:
        device = self._device(handle)
        require(device.timeline is None, UNSUPPORTED)
        require(flags in (0, 2), INVALID_PARAM)
        usable = ("device", "pinned") if self.settings.mapped_io else ("device",)
        require(
            size and pointer % 32 == 0 and memory_kind(self.machine, pointer, size) in usable, INVALID_ADDRESS
        )
        self._register(out, Registration(device, pointer, size, flags))

    @export("PP")
    def mem_unregister(self, handle: int, pointer: int) -> None:
        device = self._device(handle)
        registration = self.machine.find(pointer, Registration)
        require(registration and registration.device is device, INVALID_ADDRESS)
        self.machine.forget(pointer)
        self._report_fault(device)

    @export("PPPI")
    def import_external_memory(self, handle: int, description: int, out: int, flags: int) -> None:
        device = self._importer(handle, description)
        require(flags < 4, INVALID_PARAM)
        target, size = read(description, "QQ")
        buffer = self.machine.find(target, BufferObject) or panic(
            "cuDLA was given an invalid NvSciBuf object"
        )
        require(0 < size <= buffer.device.size and buffer.device.ctypes.data % 32 == 0, INVALID_ADDRESS)
        self._register(out, Registration(device, buffer, size, flags))

    @export("PPPI")
    def import_external_semaphore(self, handle: int, description: int, out: int, flags: int) -> None:
        device = self._importer(handle, description)
        require(not flags, INVALID_PARAM)
        (target,) = read(description, "Q")
        source = self.machine.find(target, SyncObject) or panic("cuDLA was given an invalid NvSciSync object")
        self._register(out, Registration(device, source))

    @export("PI")
    def get_nv_sci_sync_attributes(self, handle: int, role: int) -> None:
        require(handle and role in (WAIT, SIGNAL), INVALID_PARAM)
        attributes = self.machine.find(handle, AttributeList) or panic(
            "cuDLA was given an invalid NvSciSync list"
        )
        require(not attributes.reconciled and PERMISSION not in attributes.values, NVSCI)
        attributes.put(PERMISSION, role.to_bytes(8, "little"))

    @export("PPIPI")
    def submit_task(self, handle: int, tasks: int, count: int, stream: int, flags: int) -> None:
        device = self._device(handle)
        self._report_fault(device)
        cudla_tasks.submit(self.machine, device, tasks, count, stream, flags)

    @export("P")
    def get_last_error(self, handle: int) -> None:
        self._report_fault(self._device(handle))

    @export("PI")
    def get_external_export_table(self, out: int, flags: int) -> None:
        require(out and not flags, INVALID_PARAM)
        write(out, "Q", ctypes.addressof(self._export_table))

    def _translate_statistics(
        self, handle: int, raw: int, mhz: int, index: int, request: int, out: int
    ) -> None:
        self._device(handle)
        require(raw and mhz and out and not index and request in (0, 1), INVALID_PARAM)
        text = f"layer_name,start_ms,end_ms\nemulated network,0,{read(raw, 'd')[0]}\n".encode()
        if request:
            ctypes.memmove(read(out, "Q")[0], text, len(text))
        else:
            write(out, "Q", len(text))
