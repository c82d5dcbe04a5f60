"""From a model to an executable: lower, fuse, choose variants, write WGSL, and load it on the device."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu.executable import WgpuExecutable
from trivium.providers.wgpu.fusion import fuse
from trivium.providers.wgpu.generation import Generator
from trivium.providers.wgpu.gpu import Gpu
from trivium.providers.wgpu.ir.node import Refusal, building
from trivium.providers.wgpu.lowering import lower
from trivium.providers.wgpu.shader import Kernel
from trivium.providers.wgpu.tuning import tune

logger = logging.getLogger(__name__)


def compile_model(gpu: Gpu, model: Model, settings: Settings, effort: Effort) -> WgpuExecutable:
    """The options are for tests and experiments: `family` is `hardware` or `software`, whatever the adapter,
    and `variant` takes each kernel's variant of that rank."""
    disabled = [name.strip() for name in os.environ.get("TRIVIUM_DISABLE", "").split(",")]
    options, capabilities = dict(settings.options), gpu.capabilities
    if unknown := options.keys() - {"family", "variant"}:
        raise DataError(f"wgpu has no option {min(unknown)!r}. Remove it, or tune the model again.")
    if "family" in options:
        capabilities = replace(capabilities, software=options["family"] == "software")
    with building:
        network = lower(model, capabilities)
        steps = fuse(network.outputs, capabilities.bindings, enabled="fusion" not in disabled)
        generator = Generator(steps, capabilities)
        for pattern in generator.patterns:
            pattern.choice = int(options.get("variant", 0)) % len(pattern.variants)
    if "variant" not in options:
        tune(gpu, generator.patterns, effort)
    try:
        with building:
            kernels = generator.kernels()
    except Refusal as refusal:
        raise UnsupportedError(f"wgpu cannot run this subgraph: {refusal}. Allow another device.") from None
    logger.debug("%d operations became %d kernels", len(model.operations), len(kernels))
    if folder := os.environ.get("TRIVIUM_DUMP"):
        _dump(kernels, Path(folder))
    inputs, outputs = ([model.types[name] for name in names] for names in (model.inputs, model.outputs))
    boundary = (*network.inputs, *network.outputs)
    executable = WgpuExecutable(gpu, kernels, boundary, inputs, outputs, reuse="reuse" not in disabled)
    executable.warm()
    return executable


def _dump(kernels: Sequence[Kernel], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, kernel in enumerate(kernels):
        head = f"// {kernel.operation!r}: {kernel.name}, in {kernel.workgroups} workgroups\n"
        digest = hashlib.sha256(kernel.text.encode()).hexdigest()[:8]
        (folder / f"kernel-{number:03}-{digest}.wgsl").write_text(head + kernel.text, encoding="utf-8")
