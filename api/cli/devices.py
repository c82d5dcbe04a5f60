"""`trivium devices`: what this machine has, what it lacks, and how to get that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from trivium.cli.flags import ContextFlags, Emulate
from trivium.cli.output import Output
from trivium.context import inventory_of
from trivium.profiles.machine import Machine
from trivium.providers import registry
from trivium.providers.interface import Device, Missing
from trivium.reports import wording

_ROLES = {"engine": "", "reference": "the reference", "last-resort": "the last resort"}


def devices(output: Output, emulate: Emulate = False) -> None:
    """List this machine's devices, and how to get those that are missing."""
    found = registry.discover(inventory_of(ContextFlags(emulate=emulate).create()).options.emulate)
    machine, present = Machine.current(), (*found.devices, *found.on_request)
    output.section("Devices", [str(machine), *device_table(present)])
    if found.missing:
        output.write()
        output.section("Missing", missing_lines(found.missing))
    described = [
        {key: value for key, value in vars(device).items() if key != "capabilities"} for device in present
    ]
    output.document({"machine": machine, "devices": described, "missing": found.missing})


def device_table(found: Sequence[Device]) -> list[str]:
    header = "device", "kind", "computes in", "memory", "version", "role", "hardware", "name"
    rows = [
        (
            device.label,
            device.kind,
            " ".join(device.precisions),
            "" if device.memory is None else wording.size(device.memory),
            device.engine_version.partition("-")[0],
            "only by its id" if device.on_request else _ROLES[device.role],
            device.hardware,
            f"{device.name} ({device.driver})" if device.driver else device.name,
        )
        for device in found
    ]
    return wording.table(header, rows, ["memory"]) + [wording.EMULATED] * any(d.emulated for d in found)


def missing_lines(missing: Iterable[Missing]) -> list[str]:
    return [line for each in missing for line in (f"{each.what}: {each.cause}", f"    {each.fix}")]
