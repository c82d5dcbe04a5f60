"""Finds the execution providers, other than the CPU's, that the user's onnxruntime has."""

from __future__ import annotations

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from types import ModuleType
from typing import Any

from trivium.providers.interface import Device, Kind, Missing
from trivium.providers.native_output import captured_stderr
from trivium.providers.onnxruntime import engine

_PLUG_IN_PREFIX = "onnxruntime_ep_"
_WEBGPU = "WebGpuExecutionProvider"
_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
# Azure's provider sends the inputs to a remote service.
_NEVER = ("CPUExecutionProvider", "AzureExecutionProvider")
# For providers that do not say what hardware they use. Any other is taken to use the CPU.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(
        ("cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx", "dml", "coreml", "webgpu"), "gpu"
    ),
    **dict.fromkeys(("qnn", "vitisai", "nnapi", "cann", "rknpu", "vsinpu"), "npu"),
}
_OPTIONS: dict[str, dict[str, str]] = {
    # TF32, the default, has float16's mantissa.
    "cuda": {"use_tf32": "0"},
    # The older format, and the Neural Engine, compute in float16.
    "coreml": {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"},
    "qnn": {"backend_type": "htp"},
}
_START_SECONDS = 60
_START = """\
import json, sys
name, options, library, sys.path[:] = json.loads(sys.argv[1])
import onnxruntime
session_options, providers = onnxruntime.SessionOptions(), [(name, options)]
if library:
    onnxruntime.register_execution_provider_library("trial", library)
    devices, providers = [x for x in onnxruntime.get_ep_devices() if x.ep_name == name], None
    session_options.add_provider_for_devices(devices[:1], options)
session = onnxruntime.InferenceSession(sys.stdin.buffer.read(), session_options, providers, enable_fallback=0)
sys.exit(0 if name in session.get_providers() else "its libraries do not load")
"""


def find_accelerators(emulate: bool) -> Iterator[Device | Missing]:
    onnxruntime = engine.load()
    plug_ins, broken = _plug_ins()
    yield from broken
    with_hardware = {x.ep_name for x in onnxruntime.get_ep_devices() if not _is_software(x)}
    for name in dict.fromkeys((*onnxruntime.get_available_providers(), *sorted(with_hardware), *plug_ins)):
        if name in _NEVER:
            continue
        identifier = f"onnxruntime:{_short(name)}"
        if name in with_hardware:
            hardware = _hardware(name)
            yield from (_describe(name, index, each) for index, each in enumerate(hardware))
        elif name == _WEBGPU and name in plug_ins and emulate:
            yield _stand_in(plug_ins[name])
        elif name in plug_ins:
            yield Missing(identifier, "its plug-in finds no hardware", "Install the device's current driver.")
        elif problem := _starts(name):
            fix = "Install the driver and libraries that this build of onnxruntime was made for."
            yield Missing(identifier, f"{name} does not start: {problem}", fix)
        else:
            yield _describe(name, 0, None)


def is_here(device: Device) -> bool:
    """Whether this machine has the device, which may come from another's profile."""
    return any(isinstance(x, Device) and x.id == device.id for x in find_accelerators(device.emulated))


def attach(device: Device, options: Any) -> list[Any] | None:
    """Point session options at the device, and return the session's `providers` argument."""
    capabilities = dict(device.capabilities)
    name = capabilities["execution_provider"]
    if not is_here(device):
        raise RuntimeError(f"{name} is not on this machine")
    if _short(name) == "dml":
        options.enable_mem_pattern = False
    chosen = _OPTIONS.get(_short(name), {})
    if "index" not in capabilities:
        return [(name, chosen)]
    options.add_provider_for_devices([_hardware(name)[int(capabilities["index"])]], chosen)
    return None


def _short(name: str) -> str:
    return name.removesuffix("ExecutionProvider").lower()


def _is_software(entry: Any) -> bool:
    return entry.device.type.name == "CPU" and _short(entry.ep_name) in _KINDS


def _hardware(name: str) -> list[Any]:
    entries = [x for x in engine.load().get_ep_devices() if x.ep_name == name]
    entries = [x for x in entries if not _is_software(x)] or entries
    # WebGPU chooses its adapter itself, whichever entry it is given.
    return entries[:1] if name == _WEBGPU else entries


def _describe(name: str, index: int, entry: Any) -> Device:
    short = _short(name)
    identifier = f"onnxruntime:{short}" + (f".{index}" if index else "")
    capabilities = [("execution_provider", name)]
    kind, label, driver, emulated = _KINDS.get(short, "cpu"), name, "", False
    if entry is not None:
        capabilities.append(("index", str(index)))
        emulated = _is_software(entry)
        kind = kind if emulated else entry.device.type.name.lower()
        described = entry.device.metadata.get("Description", f"{entry.device.vendor} {kind.upper()}")
        label = f"{name} on {'a software adapter' if emulated else described.strip()}"
        driver = entry.ep_metadata.get("version", "")
    return Device(
        identifier,
        kind,
        "onnxruntime",
        label,
        emulated=emulated,
        hardware="cpu" if emulated or kind == "cpu" else identifier,
        integrated=kind == "npu" or short == "coreml",
        precisions=("f16",) if kind == "npu" else ("f32",),
        engine_version=engine.load().__version__,
        driver=driver,
        capabilities=tuple(capabilities),
    )


@cache
def _plug_ins() -> tuple[Mapping[str, ModuleType], tuple[Missing, ...]]:
    """Registers the installed plug-in packages. Returns them by provider name, and those that are broken."""
    onnxruntime = engine.load()
    modules: dict[str, ModuleType] = {}
    broken: list[Missing] = []
    for package in sorted({x.name for x in pkgutil.iter_modules() if x.name.startswith(_PLUG_IN_PREFIX)}):
        try:
            module = importlib.import_module(package)
            names = module.get_ep_names()
            if not any(entry.ep_name in names for entry in onnxruntime.get_ep_devices()):
                onnxruntime.register_execution_provider_library(
                    _registration(module), module.get_library_path()
                )
            modules.update(dict.fromkeys(names, module))
        except Exception as error:  # Someone else's package can fail in any way.
            fix = f"Run: pip install --upgrade onnxruntime {package.replace('_', '-')}"
            broken.append(
                Missing(f"onnxruntime:{package.removeprefix(_PLUG_IN_PREFIX)}", engine.complaint(error), fix)
            )
    return modules, tuple(broken)


def _registration(module: ModuleType) -> str:
    return f"trivium.{module.__name__}"


@cache
def _stand_in(module: ModuleType) -> Device | Missing:
    if _starts(_WEBGPU, module.get_library_path()):
        return Missing(
            "onnxruntime:webgpu",
            "there is no GPU, and no software Vulkan driver that the plug-in accepts",
            "For a stand-in, install a recent lavapipe (conda-forge's mesa-lavapipe) and name its "
            "lvp_icd.*.json in VK_DRIVER_FILES.",
        )
    if not _hardware(_WEBGPU):
        # The plug-in reads the variable when it is registered.
        onnxruntime = engine.load()
        os.environ[_ALLOW_SOFTWARE] = "1"
        with captured_stderr():
            onnxruntime.unregister_execution_provider_library(_registration(module))
            onnxruntime.register_execution_provider_library(_registration(module), module.get_library_path())
    return _describe(_WEBGPU, 0, _hardware(_WEBGPU)[0])


@cache
def _starts(name: str, library: str = "") -> str | None:
    """Why a provider does not open a session, tried in a child process since a bad driver may abort."""
    import onnx.parser

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> trial (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }'
    )
    arguments = json.dumps([name, _OPTIONS.get(_short(name), {}), library, [str(x) for x in sys.path]])
    if not sys.executable or getattr(sys, "frozen", False):
        return "this program has no Python interpreter to try it in"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _START, arguments],
            input=model.SerializeToString(),
            capture_output=True,
            timeout=_START_SECONDS,
            env=os.environ | ({_ALLOW_SOFTWARE: "1"} if library else {}),
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return None if child.returncode == 0 else last_line[-300:] or f"exit status {child.returncode}"
