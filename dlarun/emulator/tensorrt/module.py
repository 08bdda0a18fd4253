"""Assembles the module for one release. Names that the release lacks are really absent."""

from types import ModuleType
from typing import Any

from dlarun.emulator.machine import Machine
from dlarun.emulator.settings import RELEASES
from dlarun.emulator.tensorrt import building, network, running
from dlarun.emulator.tensorrt.enums import Severity, enums_of


class ILogger:
    Severity = Severity

    def log(self, severity: Any, msg: str) -> None:
        raise NotImplementedError


class IProfiler:
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise NotImplementedError


def init_libnvinfer_plugins(logger: ILogger, namespace: str) -> bool:
    return True  # there are none to register


def make_module(machine: Machine) -> Any:
    trt: Any = ModuleType("tensorrt")
    trt.__version__ = release = RELEASES[machine.settings.tensorrt]
    trt._machine = machine
    trt._version = tuple(map(int, release.split(".")))
    weakly_typed = trt._version[0] < 11
    vars(trt).update(
        enums_of(trt._version[0]),
        ILogger=ILogger,
        IProfiler=IProfiler,
        init_libnvinfer_plugins=init_libnvinfer_plugins,
        ITensor=network.WeakTensor if weakly_typed else network.Tensor,
        ILayer=network.WeakLayer if weakly_typed else network.Layer,
        INetworkDefinition=network.Network,
        OnnxParser=network.Parser,
        ParserError=network.ParserError,
        IBuilderConfig=building.Config,
        ITimingCache=building.TimingCache,
        ICudaEngine=running.Engine,
        IExecutionContext=running.Context,
        EngineInspector=running.Inspector,
        Builder=type("Builder", (building.Builder,), {"_trt": trt, "__slots__": ()}),
        Runtime=type("Runtime", (running.Runtime,), {"_trt": trt, "__slots__": ()}),
    )
    return trt
