"""Runs the self-test as jobs in child processes, so that a crash or a hang is a finding like any other."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.selftest import examination
from trivium.selftest.findings import Finding, Section

_LARGEST_SHARE = 0.4
"""Of the time that is left, what a job may take while others wait."""
_LAST_WORDS = 400


@dataclass(frozen=True)
class Job:
    devices: tuple[Device, ...]
    network: str | None = None
    """The network to time on all the devices. Without one, the one device is examined."""

    def __str__(self) -> str:
        return f"timing the {self.network}" if self.network else f"checking {self.devices[0].label}"


def run_all(devices: Sequence[Device], seconds: float, announce: Callable[[str], None]) -> list[Finding]:
    end, findings = time.monotonic() + seconds, []

    def run(job: Job, *, last: bool) -> bool:
        announce(str(job))
        found, survived = _run(job, (end - time.monotonic()) * (1 if last else _LARGEST_SHARE))
        findings.extend(found)
        return survived

    # A device that takes its process down would spoil the timing of the others.
    sound = [device for device in devices if run(Job((device,)), last=False)]
    if engines := tuple(device for device in sound if device.role != "last-resort"):
        for number, name in enumerate(examination.NETWORKS, 1):
            run(Job(engines, name), last=number == len(examination.NETWORKS))
    return findings


def _run(job: Job, seconds: float) -> tuple[list[Finding], bool]:
    """The job's findings, and whether its process ended well."""
    with tempfile.TemporaryDirectory(prefix="trivium-selftest-") as folder:
        log = Path(folder, "findings")
        log.touch()
        command = [sys.executable, "-P", "-m", __name__, msgspec.json.encode(job).decode(), log]
        try:
            done = subprocess.run(command, capture_output=True, errors="replace", timeout=max(seconds, 0))
        except subprocess.TimeoutExpired:
            outcome, ending = "unfinished", f"it ran out of its {max(seconds, 0):.0f} s"
        else:
            said = " ".join(done.stderr.split())[-_LAST_WORDS:]
            outcome, ending = (
                "failed",
                done.returncode and f"its process ended with {done.returncode}: {said}",
            )
        lines = log.read_bytes().split(b"\n")[:-1]
    found = [msgspec.json.decode(line, type=Finding) for line in lines]
    latest: dict[tuple[Section, str, str], Finding] = {
        (each.section, each.name, each.device): each for each in found
    }
    if ending:
        section: Section = "network" if job.network else "check"
        name = job.network or "the rest"
        everywhere: list[tuple[Section, str, str]] = [(section, name, each.label) for each in job.devices]
        interrupted = [key for key, each in latest.items() if each.outcome == "unfinished"]
        for key in interrupted or everywhere:
            known = latest.get(key) or Finding(*key, "unfinished")
            latest[key] = replace(known, outcome=outcome, detail=ending)
    return list(latest.values()), not ending


def _work(job: Job, log: Path) -> None:
    for device in job.devices:
        # A provider may open its devices while it lists them.
        registry.discover(device.emulated, (device.provider,))
    if job.network:
        findings = examination.time_network(job.network, job.devices)
    else:
        findings = examination.examine_device(job.devices[0])
    with log.open("ab", buffering=0) as file:
        for finding in findings:
            file.write(msgspec.json.encode(finding) + b"\n")


if __name__ == "__main__":
    _work(msgspec.json.decode(sys.argv[1], type=Job), Path(sys.argv[2]))
