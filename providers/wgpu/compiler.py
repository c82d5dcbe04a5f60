"""From a model to an executable: lower, fuse, choose variants, write WGSL, and load it on the device."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.executable import OpenExecutable, StaticExecutable, WgpuExecutable
from trivium.providers.wgpu.fusion import fuse
from trivium.providers.wgpu.generation import Generator
from trivium.providers.wgpu.gpu import Gpu
from trivium.providers.wgpu.ir.node import Refusal, building
from trivium.providers.wgpu.ir.sizes import Numbers
from trivium.providers.wgpu.kernels.variants import named
from trivium.providers.wgpu.loaded import Arena, Loaded
from trivium.providers.wgpu.lowering import Network, lower
from trivium.providers.wgpu.open_shapes import OpenShapes
from trivium.providers.wgpu.shader import Kernel
from trivium.providers.wgpu.tuning import tune
from trivium.providers.wgpu.values import Values, has_open_inputs

logger = logging.getLogger(__name__)


def compile_model(gpu: Gpu, model: Model, settings: Settings, effort: Effort) -> WgpuExecutable:
    """The options are for tests and experiments: `family` is `hardware` or `software`, whatever the adapter,
    `variant` takes each kernel's variant of that rank, and `kernel` the one of that name where it fits."""
    options, capabilities = dict(settings.options), gpu.capabilities
    if unknown := options.keys() - {"family", "variant", "kernel"}:
        raise DataError(f"wgpu has no option {min(unknown)!r}. Remove it, or tune the model again.")
    if "family" in options:
        capabilities = replace(capabilities, software=options["family"] == "software")
    capabilities = replace(capabilities, float16=capabilities.float16 and settings.precision == "f16")
    load = partial(_load, gpu, capabilities, options, Arena(gpu))
    if has_open_inputs(model):
        # Variants are timed only for fixed shapes: no one timing holds for a range of them.
        return OpenExecutable(gpu, model, partial(OpenShapes, model, partial(load, None)))
    return StaticExecutable(gpu, model, load(effort, Values(model)).sized(Numbers()))


def _load(
    gpu: Gpu,
    capabilities: Capabilities,
    options: Mapping[str, str],
    arena: Arena,
    effort: Effort | None,
    values: Values,
) -> Loaded:
    disabled = [name.strip() for name in os.environ.get("TRIVIUM_DISABLE", "").split(",")]
    with building:
        network = lower(values, capabilities)
    try:
        try:
            kernels = _generate(gpu, network, capabilities, effort, options, fused="fusion" not in disabled)
        except Refusal as refusal:
            # Operations that each fit the limits may together not.
            logger.debug("compiling without fusion, since a fused kernel was refused: %s", refusal)
            kernels = _generate(gpu, network, capabilities, None, options, fused=False)
    except Refusal as refusal:
        raise UnsupportedError(f"wgpu cannot run this subgraph: {refusal}. Allow another device.") from None
    logger.debug("%d operations became %d kernels", len(values.model.operations), len(kernels))
    if folder := os.environ.get("TRIVIUM_DUMP"):
        _dump(kernels, Path(folder))
    return Loaded(gpu, kernels, network, arena, reuse="reuse" not in disabled)


def _generate(
    gpu: Gpu,
    network: Network,
    capabilities: Capabilities,
    effort: Effort | None,
    options: Mapping[str, str],
    *,
    fused: bool,
) -> list[Kernel]:
    with building:
        generator = Generator(fuse(network.outputs, capabilities.bindings, enabled=fused), capabilities)
        for pattern in generator.patterns:
            if "kernel" in options:
                pattern.variants = named(options["kernel"], pattern.stage, capabilities) or pattern.variants
            pattern.choice = int(options.get("variant", 0)) % len(pattern.variants)
    if effort is not None and "variant" not in options:
        tune(gpu, generator.patterns, effort)
    with building:
        return generator.kernels()


def _dump(kernels: Sequence[Kernel], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, kernel in enumerate(kernels):
        head = f"// {kernel.operation!r}: {kernel.name}, in {kernel.workgroups} workgroups\n"
        digest = hashlib.sha256(kernel.text.encode()).hexdigest()[:8]
        (folder / f"kernel-{number:03}-{digest}.wgsl").write_text(head + kernel.text, encoding="utf-8")
