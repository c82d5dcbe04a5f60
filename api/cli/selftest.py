"""`trivium selftest`: checks and times every device, and writes a report to attach to a bug."""

from __future__ import annotations

from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from trivium.cli import files
from trivium.cli.devices import device_table
from trivium.cli.flags import ContextFlags, Devices, Emulate, option
from trivium.cli.output import Output, notice
from trivium.graph.errors import DataError
from trivium.profiles.machine import Machine
from trivium.selftest import findings, jobs

_PACKAGES = ("trivium", "numpy", "onnx", "openvino", "wgpu")


def selftest(
    output: Output,
    devices: Devices = None,
    emulate: Emulate = False,
    report: Annotated[Path, option("--report", value="FILE", help="Where to write the report.")] = Path(
        "trivium-selftest.json"
    ),
    seconds: Annotated[float, option("--seconds", value="SECONDS", help="The longest it may take.")] = 450,
) -> None:
    """Check and time every device here, with no download, and write a report."""
    if not 0 < seconds < float("inf"):
        raise DataError(f"--seconds is {seconds:g}; expected a positive number, such as 450.")
    files.check_writable(report)
    chosen, machine = ContextFlags(devices=devices, emulate=emulate).create().devices, Machine.current()
    output.section("Devices", [str(machine), *device_table(chosen)])
    found = jobs.run_all(chosen, seconds, notice)
    for title, lines in (
        ("Checks", findings.check_lines(found)),
        ("Rates", findings.rate_lines(found)),
        ("Networks", findings.network_lines(found, chosen)),
    ):
        output.write()
        output.section(title, lines)
    versions = {each.name: each.version for each in distributions() if each.name.startswith(_PACKAGES)}
    document = {"machine": machine, "packages": versions, "devices": chosen, "findings": found}
    files.write(report, msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    output.document(document)
    notice(f"The report is in {report}.")
    if any(each.outcome in ("failed", "unfinished") for each in found):
        raise typer.Exit(1)
