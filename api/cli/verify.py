"""`trivium verify`: each device against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import typer

from trivium import progress
from trivium.cli.flags import ContextFlags, Devices, Emulate, InputFlags, ModelPath, Threads, Tolerance
from trivium.cli.job import Job
from trivium.cli.output import Output
from trivium.options import compile_options
from trivium.reports import wording
from trivium.tuner.options import DEFAULT_BUDGET
from trivium.tuner.samples import Feed
from trivium.tuner.verify.audit import Finding, audit


def verify(
    model: ModelPath,
    inputs: InputFlags,
    output: Output,
    devices: Devices = None,
    emulate: Emulate = False,
    threads: Threads = None,
    tolerance: Tolerance = None,
) -> None:
    """Compare each device with the reference, and name the first tensor that differs."""
    job = Job(ContextFlags(devices=devices, emulate=emulate, threads=threads).create(), model, inputs)
    tuner = job.tuner(compile_options({"tolerance": tolerance}))

    def check(feed: Feed) -> list[Finding]:
        with progress.shown(DEFAULT_BUDGET) as clock:
            return list(audit(tuner, [feed], clock))

    findings = job.attempt(check)
    header = "device", "operations", "refused", "error", "tolerance", "result"
    rows = [
        (
            each.device.label,
            f"{each.operations:,}",
            f"{each.refused:,}",
            wording.error(each.difference.error if math.isfinite(each.difference.error) else None),
            f"{each.tolerance:g}",
            _result(each),
        )
        for each in findings
    ]
    output.section("Against the reference", wording.table(header, rows, header[1:-1]))
    failures = [each for each in findings if not each.passed]
    for each in failures:
        output.write()
        output.section(f"Where {each.device.label} goes wrong", _whereabouts(each))
    records = [_record(each) for each in findings]
    output.document({"passed": not failures, "made_up_inputs": job.is_made_up, "devices": records})
    if failures:
        raise typer.Exit(1)


def _result(finding: Finding) -> str:
    if finding.passed:
        return "passed" if finding.operations else "ran nothing"
    return "failed" if finding.difference.failure else "differs"


def _whereabouts(finding: Finding) -> Iterator[str]:
    if (first := finding.first) is not None:
        names = first.subgraph.operations
        place = (
            names[0] if len(names) == 1 else f"the {len(names):,} operations from {names[0]} to {names[-1]}"
        )
        if first.difference.error > finding.tolerance:
            yield f"first tensor  {first.difference}"
            yield f"computed by   {place}, from the reference's own values"
        else:
            yield "no part is wrong alone, but their errors add up"
            yield f"worst tensor  {first.difference}"
            yield f"computed by   {place}"
    yield from (finding.difference.failure or f"worst output  {finding.difference}").splitlines()


def _record(finding: Finding) -> dict[str, Any]:
    first, difference = finding.first, finding.difference
    return {
        "id": finding.device.id,
        "emulated": finding.device.emulated,
        "passed": finding.passed,
        "operations": finding.operations,
        "refused": finding.refused,
        "tolerance": finding.tolerance,
        "error": difference.error,
        "output": difference.tensor or None,
        "failure": difference.failure or None,
        "first": first
        and {
            "tensor": first.difference.tensor or None,
            "error": first.difference.error,
            "operations": first.subgraph.operations,
        },
    }
