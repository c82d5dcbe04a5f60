"""What runs where and why, as the plain data that every report is rendered from. Times are seconds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import msgspec

from trivium.partitioner.plan import Plan, Subgraph
from trivium.providers.interface import Device, Settings
from trivium.reports import phrases
from trivium.reports.reasons import CutRow, OperationRow, Reasons
from trivium.runtime.frame import Span
from trivium.runtime.steps import sequence
from trivium.scheduler.scheduler import Scheduler
from trivium.scheduler.statistics import arithmetic_shares
from trivium.tuner.goal import Score
from trivium.tuner.report import PlanReport, Trial

FORMAT_VERSION = 1


class DeviceRow(msgspec.Struct, omit_defaults=True):
    id: str
    kind: str
    name: str
    emulated: bool
    operations: int
    share: float | None = None
    """Its part of the arithmetic, from 0 to 1."""
    timed: bool | None = None
    """Whether its predicted times rest on timings of this model. If not, they only serve to rank plans."""


class CandidateRow(msgspec.Struct):
    label: str
    outcome: str
    subgraphs: int
    emulated: bool
    predicted: float | None
    measured: float | None
    spread: float | None
    error: float | None
    score: Score | msgspec.UnsetType = msgspec.UNSET
    """Where it was judged by an accuracy goal."""


class SubgraphRow(msgspec.Struct):
    device: str
    emulated: bool
    operations: int
    first: str
    last: str
    settings: dict[str, str]
    """Those that are not the default."""
    predicted: float
    measured: float | None


class TransferRow(msgspec.Struct):
    tensor: str
    source: str
    target: str
    emulated: bool
    nbytes: int
    predicted: float
    measured: float | None


class Step(msgspec.Struct):
    """When a subgraph or a transfer runs. Of the two indices, one is set."""

    subgraph: int | None
    transfer: int | None
    start: float
    seconds: float


class FoldedRow(msgspec.Struct):
    name: str
    type: str


class RewrittenRow(msgspec.Struct):
    name: str
    type: str
    form: str


class Explanation(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    origin: str
    verification: str
    error: float | None
    tolerance: float
    score: Score | msgspec.UnsetType = msgspec.UNSET
    by_goal: bool | msgspec.UnsetType = msgspec.UNSET
    """Set where an accuracy goal takes the place of the tolerance for this plan."""
    predicted: float
    measured: float | None
    emulated: bool
    """Whether the plan uses a stand-in, so that its times say nothing about real hardware."""
    overlap: bool
    shapes: dict[str, tuple[int, ...]]
    """The input shapes at which the times hold."""
    any_shapes: bool | msgspec.UnsetType = msgspec.UNSET
    """Whether the plan takes other shapes too."""
    kinds: list[str]
    devices: list[DeviceRow]
    """All that were considered."""
    avoided: dict[str, str]
    notes: list[str]
    race: list[CandidateRow]
    subgraphs: list[SubgraphRow]
    transfers: list[TransferRow]
    cuts: list[CutRow]
    timeline: list[Step]
    """Measured where the subgraphs have a measured time, and otherwise predicted with no overlap."""
    operations: list[OperationRow]
    folded: list[FoldedRow]
    rewritten: list[RewrittenRow]

    def is_timed(self, device_id: str) -> bool:
        return any(device.id == device_id and device.timed is not False for device in self.devices)

    @property
    def is_calibrated(self) -> bool:
        """Whether `predicted` may be shown as a prediction."""
        return all(self.is_timed(device.id) for device in self.devices if device.operations)

    def label(self, name: str) -> str:
        """A device id or a memory space as reports show it."""
        emulated = any(device.emulated and device.id == name for device in self.devices)
        return f"{name} (emulated)" if emulated else name


def of_graph(scheduler: Scheduler, spans: Sequence[Span] = ()) -> Explanation:
    """The plan of the latest request, with notes on the buckets and on what serves `map`."""
    explanation = describe(scheduler.report(), spans)
    explanation.notes += scheduler.notes_on_sizes()
    throughput = scheduler.throughput_report()
    explanation.notes += [*phrases.throughput(throughput), *phrases.batching(throughput)]
    return explanation


def describe(report: PlanReport, spans: Sequence[Span] = ()) -> Explanation:
    """`spans`, from a traced run of this plan, give each step a measured time."""
    plan, tuning, specialised = report.plan, report.tuning, report.specialised
    reasons = Reasons(report)
    timeline = _timeline(plan, spans)
    traced = timeline if spans else []
    subgraph_times = {step.subgraph: step.seconds for step in traced}
    transfer_times = {step.transfer: step.seconds for step in traced}
    counts = Counter(device.id for device in plan.placement.values())
    shares = {device.id: share for device, share in arithmetic_shares(specialised, plan).items()}
    devices, timed = reasons.devices.values(), report.profile.models[0].operations
    stand_ins = {device.space for device in devices if device.emulated}
    source, model = specialised.source, specialised.model
    kept = {*model.by_name, *model.origins.values(), *specialised.rewrites}
    return Explanation(
        origin=phrases.origin(tuning),
        verification=tuning.verification,
        error=tuning.error,
        tolerance=tuning.tolerance,
        score=tuning.score or msgspec.UNSET,
        by_goal=report.is_judged_by_goal or msgspec.UNSET,
        predicted=plan.predicted,
        measured=tuning.measured,
        emulated=any(subgraph.device.emulated for subgraph in plan.subgraphs),
        overlap=plan.overlap,
        shapes={name: tuple(map(int, shape)) for name, shape in specialised.sizes.items()},
        any_shapes=not specialised.fixed and any(not source.types[name].is_static for name in source.inputs),
        kinds=list(plan.kinds) or ["cpu"],
        devices=[
            DeviceRow(d.id, d.kind, d.name, d.emulated, counts[d.id], shares.get(d.id, 0.0), d.id in timed)
            for d in devices
        ],
        avoided=dict(report.avoided),
        notes=list(tuning.notes),
        race=[_candidate(each) for each in tuning.trials],
        subgraphs=[_subgraph(each, subgraph_times.get(index)) for index, each in enumerate(plan.subgraphs)],
        transfers=[
            TransferRow(
                each.tensor,
                each.source,
                each.target,
                not stand_ins.isdisjoint((each.source, each.target)),
                each.nbytes,
                each.predicted,
                transfer_times.get(index),
            )
            for index, each in enumerate(plan.transfers)
        ],
        cuts=reasons.cuts(),
        timeline=timeline,
        operations=reasons.operations(),
        folded=[FoldedRow(op.name, op.op_type) for op in source.operations if op.name not in kept],
        rewritten=[
            RewrittenRow(name, source.by_name[name].op_type if name in source.by_name else "", form)
            for name, form in specialised.rewrites.items()
        ],
    )


def changed_settings(device: Device, settings: Settings) -> dict[str, str]:
    changed: dict[str, str] = {}
    precision = settings.precision or device.precisions[0]
    if precision != "f32":
        changed["precision"] = precision
    if settings.quantisation is not None:
        changed["quantisation"] = str(settings.quantisation)
    if settings.threads is not None:
        changed["threads"] = str(settings.threads)
    if settings.concurrency != 1:
        changed["concurrency"] = str(settings.concurrency)
    return changed | dict(settings.options)


def _candidate(trial: Trial) -> CandidateRow:
    times = trial.predicted, trial.measured, trial.spread
    accuracy = trial.error, trial.score or msgspec.UNSET
    return CandidateRow(
        trial.label, phrases.outcome(trial), trial.subgraphs, trial.emulated, *times, *accuracy
    )


def _subgraph(subgraph: Subgraph, measured: float | None) -> SubgraphRow:
    device, names = subgraph.device, subgraph.operations
    settings = changed_settings(device, subgraph.settings)
    return SubgraphRow(
        device.id, device.emulated, len(names), names[0], names[-1], settings, subgraph.predicted, measured
    )


def _timeline(plan: Plan, spans: Sequence[Span]) -> list[Step]:
    # A program may have repriced its plan since its steps were made, so they are matched by content.
    subgraphs = {each.operations[0]: index for index, each in enumerate(plan.subgraphs)}
    transfers = {(each.tensor, each.target): index for index, each in enumerate(plan.transfers)}
    if not spans:
        spans, start = [], 0.0
        for step in sequence(plan):
            spans.append(Span(step.work, start, step.work.predicted))
            start += step.work.predicted
    return [
        Step(subgraphs[span.work.operations[0]], None, span.start, span.seconds)
        if isinstance(span.work, Subgraph)
        else Step(None, transfers[span.work.tensor, span.work.target], span.start, span.seconds)
        for span in spans
    ]
