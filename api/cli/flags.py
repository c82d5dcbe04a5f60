"""The groups of flags that commands share. A command takes a group by naming it as a parameter's type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from trivium.context import Context, create_context
from trivium.graph.errors import DataError
from trivium.tuner.options import PowerPreference


def option(*names: str, help: str, value: str | None = None, panel: str | None = None) -> Any:
    return typer.Option(*names, metavar=value, help=help, rich_help_panel=panel)


MODEL_HELP = "An .onnx file, or hf://owner/repo/file."
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]

_DEVICES, _TUNING, _INPUTS = "Devices", "Tuning", "Inputs (made up if none are given)"

Devices = Annotated[
    list[str] | None,
    option("--devices", value="A,B", help="Use only these kinds, providers or ids.", panel=_DEVICES),
]
Emulate = Annotated[
    bool, option("--emulate", help="Admit stand-ins for a missing GPU and NPU.", panel=_DEVICES)
]
Threads = Annotated[
    int | None, option("--threads", value="N", help="The most threads for a CPU engine.", panel=_DEVICES)
]
Tolerance = Annotated[
    float | None,
    option(
        "--tolerance",
        value="ERROR",
        help="The allowed error: 1e-4 by default, or 1e-2 for float16, the NPU and low power.",
        panel=_TUNING,
    ),
]
Accuracy = Annotated[
    list[str] | None,
    option(
        "--accuracy",
        value="METRIC=LEAST",
        help="With --samples, for --tolerance: cosine=0.99, top1=0.99, snr=30, or OUTPUT:cosine=0.99.",
        panel=_TUNING,
    ),
]
Budget = Annotated[
    float | None,
    option(
        "--budget",
        value="SECONDS",
        help="Time for tuning: 30 by default, or 150 with --accuracy; 0 plans from estimates.",
        panel=_TUNING,
    ),
]
Seconds = Annotated[float, option("--seconds", value="SECONDS", help="How long to race.")]


@dataclass(frozen=True)
class ContextFlags:
    devices: Devices = None
    prefer: Annotated[
        str | None,
        option("--prefer", value="DEVICE", help="Give it all that it runs correctly.", panel=_DEVICES),
    ] = None
    power_preference: Annotated[
        str,
        option(
            "--power-preference", value="NAME", help="default, high-performance or low-power.", panel=_DEVICES
        ),
    ] = "default"
    emulate: Emulate = False
    threads: Threads = None
    isolate: Annotated[
        bool | None,
        option("--isolate/--no-isolate", help="Run GPUs and NPUs in a child process.", panel=_DEVICES),
    ] = None
    memory_limit: Annotated[
        str | None,
        option(
            "--memory-limit", value="SIZE", help="For each GPU and NPU: 6GB, or 0.25 of it.", panel=_DEVICES
        ),
    ] = None

    def create(self, isolate: bool = False) -> Context:
        """`isolate` is the command's default."""
        names = self.devices and [name.strip() for each in self.devices for name in each.split(",")]
        return create_context(
            devices=names or None,
            prefer=self.prefer,
            power_preference=cast(PowerPreference, self.power_preference),
            emulate=self.emulate or None,
            threads=self.threads,
            isolate=isolate if self.isolate is None else self.isolate,
            memory_limit=self.memory_limit,
        )


@dataclass(frozen=True)
class CompileFlags:
    tolerance: Tolerance = None
    accuracy: Accuracy = None
    pin: Annotated[
        list[str] | None,
        option(
            "--pin",
            value="PATTERN=DEVICE",
            help="Place the operations that match a name, glob or type. Repeatable.",
            panel=_TUNING,
        ),
    ] = None
    budget: Budget = None
    profile: Annotated[
        Path | None, option("--profile", value="FILE", help="Plan from a saved profile.", panel=_TUNING)
    ] = None
    plan: Annotated[
        Path | None, option("--plan", value="FILE", help="Apply a saved plan.", panel=_TUNING)
    ] = None

    def keywords(self) -> dict[str, Any]:
        """For `Context.compile`."""
        return vars(self) | {"pin": self.pins(), "accuracy": accuracy_goal(self.accuracy)}

    def pins(self) -> dict[str, str]:
        pins: dict[str, str] = {}
        for text in self.pin or ():
            pattern, _, device = text.rpartition("=")
            if not (pattern and device):
                raise DataError(f"--pin {text!r} is not PATTERN=DEVICE. Write it as in --pin Conv=gpu.")
            if pins.setdefault(pattern, device) != device:
                raise DataError(f"--pin sends {pattern!r} to {pins[pattern]} and to {device}. Drop one.")
        return pins


def accuracy_goal(texts: Sequence[str] | None) -> dict[str, dict[str, float]] | None:
    """From `--accuracy`, by output. The empty name stands for every output."""
    goal: dict[str, dict[str, float]] = {}
    for text in texts or ():
        subject, _, number = text.rpartition("=")
        output, _, metric = subject.rpartition(":")
        try:
            least = float(number)
        except ValueError:
            least = None
        if least is None or not metric:
            raise DataError(
                f"--accuracy {text!r} is not METRIC=LEAST. Write it as in --accuracy cosine=0.99."
            )
        if goal.setdefault(output.strip(), {}).setdefault(metric.strip().lower(), least) != least:
            raise DataError(f"--accuracy gives {subject!r} twice. Drop one.")
    return goal or None


@dataclass(frozen=True)
class InputFlags:
    archive: Annotated[
        Path | None, option("--inputs", value="FILE", help="An .npz file of inputs by name.", panel=_INPUTS)
    ] = None
    arrays: Annotated[
        list[str] | None,
        option("--input", value="NAME=FILE", help="One input, from an .npy file. Repeatable.", panel=_INPUTS),
    ] = None
    shapes: Annotated[
        list[str] | None,
        option("--shape", value="NAME=1x128", help="A made-up input's shape. Repeatable.", panel=_INPUTS),
    ] = None
    samples: Annotated[
        Path | None,
        option(
            "--samples",
            value="PATH",
            help="Many inputs to tune on: a folder of .npz or .npy files, or one with a leading axis.",
            panel=_INPUTS,
        ),
    ] = None

    @property
    def has_files(self) -> bool:
        return bool(self.archive or self.arrays or self.samples)
