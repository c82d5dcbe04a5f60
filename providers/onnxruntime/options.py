"""Turns `Settings` into onnxruntime's session options, with the rewrites that change answers off."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model
from trivium.graph.passes import shortcuts
from trivium.providers.interface import Device, Settings
from trivium.providers.onnxruntime import engine

AS_WRITTEN = Settings(options=(("optimization", "none"),))
"""The model as it is written, one kernel for each operation."""
INEXACT = ("inexact", "on")
"""The option that brings back the rewrites that change answers, as in a plain session."""
CONFIG_PREFIX = "config:"
"""An option with this prefix is a session configuration entry, and outranks those set here."""

_FATAL = 4
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
_FUSIONS = {"skip_norm": "SkipLayerNormFusion", "gemm": "MatMulAddFusion"}
_SWITCHES = ("arena", "inexact", "pattern", "spinning", *_FUSIONS)
_INEXACT_REWRITES = {
    "DoubleQDQPairsRemover": "makes one rounding of a coarse and a fine one",
    "WeightBiasQuantization": "rounds float weights to 8 bits",
}
# A product with quantised weights would round its activations to 8 bits too.
_EXACT_CONFIG = {"session.qdq_matmulnbits_accuracy_level": "1"}


def has_inexact_rewrites(model: Model) -> bool:
    """Whether `INEXACT` could change how the model is computed. Its rewrites all need this operator."""
    return any(operation.op_type == "DequantizeLinear" for operation in model.operations)


def as_requested(settings: Settings, requested: Iterable[tuple[str, str]]) -> Settings:
    """The settings under a caller's own options. No rewrite that either turns off is turned on."""
    choices = dict(settings.options)
    for name, value in requested:
        if name == "optimization" and choices.get(name) in LEVELS:
            value = min(value, choices[name], key=list(LEVELS).index)
        elif name == "disabled" and name in choices:
            value = f"{value},{choices[name]}"
        choices[name] = value
    return dataclasses.replace(settings, options=tuple(choices.items()))


def session_options(device: Device, settings: Settings) -> Any:
    _check(device, settings)
    onnxruntime, choices = engine.load(), dict(settings.options)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    # Builds before 1.23 have no level between "extended" and "all".
    levels = onnxruntime.GraphOptimizationLevel
    level = LEVELS[choices.get("optimization", "all")]
    options.graph_optimization_level = getattr(levels, level, levels.ORT_ENABLE_ALL)
    if level == LEVELS["none"]:
        # This is the written order. The default one puts side branches off, and holds their inputs meanwhile.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = choices.get("arena") != "off"
    options.enable_mem_pattern = choices.get("pattern") != "off"
    if settings.threads is not None:
        options.intra_op_num_threads = settings.threads
    elif settings.concurrency > 1:
        import psutil

        # Each caller's thread computes too, and the pool is shared between them.
        cores = psutil.cpu_count(logical=False) or 1
        options.intra_op_num_threads = max(1, cores - settings.concurrency + 1)
    config = {} if INEXACT in settings.options else dict(_EXACT_CONFIG)
    if choices.get("spinning", "off") == "off":
        # Threads that spin after a run starve whichever subgraph comes next.
        config["session.force_spinning_stop"] = "1"
    for name, value in choices.items():
        if name.startswith(CONFIG_PREFIX):
            config[name.removeprefix(CONFIG_PREFIX)] = value
    for name, value in config.items():
        options.add_session_config_entry(name, value)
    return options


def unwanted_rewrites(settings: Settings) -> list[str]:
    """The session's `disabled_optimizers`."""
    choices = dict(settings.options)
    unwanted = set() if INEXACT in settings.options else set(_INEXACT_REWRITES)
    unwanted.update(rewrite for name, rewrite in _FUSIONS.items() if choices.get(name) == "off")
    unwanted.update(filter(None, choices.get("disabled", "").split(",")))
    return sorted(unwanted)


def _check(device: Device, settings: Settings) -> None:
    def is_valid(name: str, value: str) -> bool:
        if name == "optimization":
            return value in LEVELS
        if name in _SWITCHES:
            return value in ("on", "off")
        return name == "disabled" or name.startswith(CONFIG_PREFIX)

    if settings.precision not in (None, *device.precisions) or not all(
        is_valid(*option) for option in settings.options
    ):
        raise UnsupportedError(
            f"{device.id} does not take {settings}. It computes in {device.precisions[0]}; its options are "
            f"optimization ({', '.join(LEVELS)}), disabled (optimisers' names, with commas), "
            f"{CONFIG_PREFIX}KEY and, each on or off, {', '.join(_SWITCHES)} and on the CPU "
            f"{', '.join(shortcuts.NAMES)}."
        )
