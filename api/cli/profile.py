"""`trivium profile`: measure this machine, so that plans for it can be made anywhere."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from trivium import progress
from trivium.cli import files
from trivium.cli.flags import (
    Accuracy,
    Budget,
    ContextFlags,
    Devices,
    Emulate,
    InputFlags,
    Threads,
    Tolerance,
    accuracy_goal,
    option,
)
from trivium.cli.job import Job
from trivium.cli.output import Output
from trivium.context import inventory_of
from trivium.graph.errors import DataError
from trivium.options import compile_options
from trivium.profiles.profile import CopyCost, ModelProfile, Profile
from trivium.reports import wording
from trivium.tuner import offline


def profile(
    inputs: InputFlags,
    output: Output,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Also time and verify this model on each device.")
    ] = None,
    path: Annotated[Path | None, option("--output", "-o", value="FILE", help="Save the profile.")] = None,
    devices: Devices = None,
    emulate: Emulate = False,
    threads: Threads = None,
    tolerance: Tolerance = None,
    accuracy: Accuracy = None,
    budget: Budget = None,
) -> None:
    """Measure this machine's devices, for `trivium tune --profile` on any other."""
    files.check_writable(path, model, inputs.archive)
    if model is None and (inputs.has_files or inputs.shapes):
        raise DataError("inputs are given, but no model. Name one: trivium profile MODEL --inputs FILE.")
    context = ContextFlags(devices=devices, emulate=emulate, threads=threads).create()
    options = compile_options({"tolerance": tolerance, "accuracy": accuracy_goal(accuracy), "budget": budget})
    job = None if model is None else Job(context, model, inputs)
    with progress.shown(math.inf) as clock:
        result = offline.profile_machine(inventory_of(context), clock)
    if job is not None:
        tuner, machine = job.tuner(options), result
        with progress.shown(options.budget) as clock:
            timed = job.attempt(
                lambda feed: offline.profile_model(tuner, job.samples or [feed], machine, clock)
            )
        result = dataclasses.replace(result, models=(timed,))
    if path is not None:
        result.save(path)

    output.section("Devices", [str(result.machine), *_devices(result)])
    for each in result.models:
        output.write()
        output.section("Model", _model(result, each))
    output.write(f"\nWrote {wording.printable(str(path))}." if path else "\nTo save it, add -o target.json.")
    output.document(json.loads(result.dumps()))


def _devices(result: Profile) -> Iterator[str]:
    header = "device", "launch", "upload", "download", "convolution", "matmul", "elementwise"
    rows = [
        (
            each.device.label + " (estimated)" * (not each.measured),
            wording.duration(each.launch),
            _copy(each.upload),
            _copy(each.download),
            f"{each.throughput['convolution'] / 1e9:,.1f} GFLOP/s",
            f"{each.throughput['matmul'] / 1e9:,.1f} GFLOP/s",
            f"{wording.size(each.throughput['elementwise'])}/s",
        )
        for each in result.devices
    ]
    yield from wording.table(header, rows, header[1:])
    if any(each.device.emulated for each in result.devices):
        yield wording.EMULATED


def _copy(cost: CopyCost | None) -> str:
    return (
        wording.ABSENT
        if cost is None
        else f"{wording.duration(cost.latency)} + {wording.size(cost.bandwidth)}/s"
    )


def _model(result: Profile, model: ModelProfile) -> list[str]:
    header = "device", "operations timed", "their time", "refused"
    rows = []
    for device in (each.device for each in result.devices if each.device.id in model.refusals):
        timed = model.operations.get(device.id, {})
        total = wording.duration(sum(timed.values()) if timed else None)
        rows.append((device.label, f"{len(timed):,}", total, f"{len(model.refusals[device.id]):,}"))
    return wording.table(header, rows, header[1:])
