"""What the self-test found, as data and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from trivium.providers.interface import Device
from trivium.reports import wording

Section = Literal["check", "rate", "network"]
Outcome = Literal["passed", "failed", "refused", "unfinished"]


@dataclass(frozen=True)
class Finding:
    section: Section
    name: str
    device: str
    """Its label, which says whether it is emulated."""
    outcome: Outcome
    detail: str = ""
    error: float | None = None
    """From onnxruntime's answer with its optimiser off."""
    seconds: float | None = None
    spread: float | None = None
    rate: float | None = None
    """Operations or bytes a second."""


def check_lines(findings: Sequence[Finding]) -> Iterator[str]:
    """A count for each device, and then each check that did not pass."""
    counts: dict[str, Counter[Outcome]] = {}
    for each in _of(findings, "check"):
        counts.setdefault(each.device, Counter())[each.outcome] += 1
    outcomes: Sequence[Outcome] = ("passed", "refused", "failed", "unfinished")
    rows = [(device, *(str(count[each] or "") for each in outcomes)) for device, count in counts.items()]
    yield from wording.table(("device", *outcomes), rows, outcomes)
    for each in _of(findings, "check"):
        if each.outcome in ("failed", "unfinished"):
            yield f"{each.device}  {each.outcome}  {each.name}: {each.detail}"


def rate_lines(findings: Sequence[Finding]) -> list[str]:
    def rate(each: Finding) -> str:
        if each.rate is None:
            return each.outcome
        return f"{each.rate / 1e9:,.1f} {'GFLOP/s' if each.name.startswith('matmul') else 'GB/s'}"

    rows = [(each.device, each.name, rate(each), each.detail) for each in _of(findings, "rate")]
    return wording.table(("device", "work", "rate", "note"), rows, ["rate"])


def network_lines(findings: Sequence[Finding], devices: Iterable[Device]) -> list[str]:
    """Each device's peer is onnxruntime's fastest device of the same kind."""
    by_label = {device.label: device for device in devices}
    timed = [each for each in _of(findings, "network") if each.seconds and each.outcome == "passed"]

    def speed_up(own: Finding) -> str:
        kind = by_label[own.device].kind
        peers = [
            (each.seconds, each.device)
            for each in timed
            if (each.name, by_label[each.device].provider, by_label[each.device].kind)
            == (own.name, "onnxruntime", kind)
        ]
        seconds, peer = min(peers, default=(None, own.device))
        return (
            f"{seconds / own.seconds:.2f}x {peer}" if seconds and own.seconds and peer != own.device else ""
        )

    header = ("network", "device", "outcome", "error", "time", "spread", "speed", "note")
    rows = [
        (
            *(each.name, each.device, each.outcome, wording.error(each.error)),
            *(wording.duration(each.seconds), wording.spread(each.spread), speed_up(each), each.detail),
        )
        for each in _of(findings, "network")
    ]
    return wording.table(header, rows, ["error", "time", "spread"])


def _of(findings: Iterable[Finding], section: Section) -> list[Finding]:
    return [each for each in findings if each.section == section]
