"""What is particular to each execution provider: its hardware, its memory, its options and its cache."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from trivium.graph.model import Model
from trivium.providers.interface import Device, Kind, Precision, Settings
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators import plug_ins

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
COREML, DIRECTML = "CoreMLExecutionProvider", "DmlExecutionProvider"
QNN, WEBGPU = "QNNExecutionProvider", "WebGpuExecutionProvider"


@dataclass(frozen=True)
class Job:
    """One session that is about to be opened."""

    device: Device
    model: Model
    settings: Settings
    folder: Path | None = None
    """Where to look for an earlier compile, and to leave this one. It is this job's alone."""


@dataclass(frozen=True)
class Vendor:
    kind: Kind = "cpu"
    """For when onnxruntime does not say what hardware the provider uses."""
    options: Callable[[Job], dict[str, str]] = lambda job: {}
    precisions: tuple[Precision, ...] = ("f32",)
    """On a GPU. Every NPU computes in float16."""
    memory: str | None = None
    """onnxruntime's name for the device's memory, if tensors can be kept there."""
    backed_by: str | None = None
    """Another provider on the same card, which takes what this one declines."""
    takes_open_shapes: bool = True
    """On a GPU. No NPU does."""
    caches: bool = False
    """Whether it compiles slowly, and can leave the result in a job's folder."""
    preload: Callable[[], None] = lambda: None
    fix: str = "Install the driver and libraries that this build of onnxruntime was made for."


def name_of(device: Device) -> str:
    return dict(device.capabilities)["execution_provider"]


def short(name: str) -> str:
    return name.removesuffix("ExecutionProvider").lower()


def vendor_of(name: str) -> Vendor:
    return _VENDORS.get(short(name), Vendor())


def _cuda(job: Job) -> dict[str, str]:
    # TF32, the default, has float16's mantissa.
    limit = {} if job.device.memory is None else {"gpu_mem_limit": str(job.device.memory)}
    return {"use_tf32": "0", **limit}


def _tensorrt(job: Job) -> dict[str, str]:
    options = {"trt_fp16_enable": str(job.settings.precision == "f16")}
    if job.device.memory is not None:
        options["trt_max_workspace_size"] = str(job.device.memory // 2)
    if job.folder is not None:
        # Its names for engines ignore the weights, which is why no two jobs share a folder.
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(job.folder)}
    return options


def _coreml(job: Job) -> dict[str, str]:
    on_npu = job.device.kind == "npu"
    # The Neural Engine takes only float16. The older format lowers float32 to that; a program does not.
    has_halves = any(type.dtype == np.float16 for type in job.model.types.values())
    options = {"ModelFormat": "NeuralNetwork" if on_npu and not has_halves else "MLProgram"}
    if "index" not in dict(job.device.capabilities):
        # Where onnxruntime lists the GPU and the Neural Engine, choosing one of them settles this.
        options["MLComputeUnits"] = "CPUAndNeuralEngine" if on_npu else "CPUAndGPU"
    if job.folder is not None:
        options["ModelCacheDirectory"] = str(job.folder)
    return options


def _qnn(job: Job) -> dict[str, str]:
    # By default the first and last quantisations of a graph are left to the CPU.
    options = {"offload_graph_io_quantization": "0"}
    if (plug_in := plug_ins.installed().get(QNN)) is None:
        return options | {"backend_type": "htp"}
    # The simulator must be told which chip to be: a Snapdragon X Elite. It then rounds as that does.
    chip = {"htp_arch": "73", "soc_model": "60"} if job.device.emulated else {}
    return options | {"backend_path": plug_in.get_qnn_htp_path(), **chip}


@cache
def _preload_cuda() -> None:
    """The loader does not look where pip puts NVIDIA's libraries, so each process must load them itself."""
    engine.load().preload_dlls()


@cache
def _preload_tensorrt() -> None:
    _preload_cuda()
    if importlib.util.find_spec("tensorrt_libs") is not None:
        importlib.import_module("tensorrt_libs")


_CUDA_FIX = 'Install NVIDIA\'s current driver, and run: pip install "onnxruntime-gpu[cuda,cudnn]"'
_VENDORS = {
    "cuda": Vendor("gpu", _cuda, memory="cuda", preload=_preload_cuda, fix=_CUDA_FIX),
    "tensorrt": Vendor(
        "gpu",
        _tensorrt,
        precisions=("f32", "f16"),
        memory="cuda",
        backed_by=CUDA,
        # It would build a new engine, for minutes, inside each request that is larger than those before.
        takes_open_shapes=False,
        caches=True,
        preload=_preload_tensorrt,
        fix="Get onnxruntime:cuda working, and install the TensorRT that this onnxruntime was built for.",
    ),
    "coreml": Vendor("gpu", _coreml, caches=True),
    "qnn": Vendor("npu", _qnn, caches=True),
    "webgpu": Vendor("gpu", memory="webgpu"),
    **dict.fromkeys(("nvtensorrtrtx", "rocm", "migraphx", "dml"), Vendor("gpu")),
    **dict.fromkeys(("vitisai", "nnapi", "cann", "rknpu", "vsinpu"), Vendor("npu")),
}
