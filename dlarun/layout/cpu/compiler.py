"""Turns a conversion into machine code that runs at any page-aligned address, with no library behind it."""

from typing import Any

from llvmlite import binding as llvm

from dlarun.layout.conversion import Conversion
from dlarun.layout.cpu.kernel import kernel_ir
from dlarun.layout.cpu.linker import link
from dlarun.layout.cpu.targets import Target


def machine_code(conversion: Conversion, target: Target) -> bytes:
    machine, module = _prepare(conversion, target)
    return link(machine.emit_object(module))


def assembly(conversion: Conversion, target: Target) -> str:
    machine, module = _prepare(conversion, target)
    return str(machine.emit_assembly(module))


def _prepare(conversion: Conversion, target: Target) -> tuple[Any, Any]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{target.machine}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, opt=3, reloc="pic", codemodel="small"
    )
    # The IR is already vector code, so it goes straight to the back end.
    module = llvm.parse_assembly(kernel_ir(conversion, target), llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    return machine, module
