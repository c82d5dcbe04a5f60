"""`trivium bench`: the tuned graph against the reference engine alone."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from trivium import progress
from trivium.cli import files
from trivium.cli.flags import CompileFlags, ContextFlags, InputFlags, ModelPath, Seconds, option
from trivium.cli.job import Compiled, Job
from trivium.cli.output import Output
from trivium.compiled import scheduler_of
from trivium.graph.errors import DataError
from trivium.graph.operators import is_random
from trivium.partitioner.plan import Subgraph
from trivium.providers.onnxruntime.options import INEXACT
from trivium.reports import trace as trace_format
from trivium.reports import wording
from trivium.scheduler.worker import WORKER
from trivium.tuner.timing import OutsideLoad, Timing, one_at_a_time, paired
from trivium.tuner.verify import accuracy
from trivium.tuner.verify.reference import Reference

_LEAST_ROUNDS = 5
_PAUSE_SECONDS = 0.02
"""Lets one engine's threads stop spinning before the other starts."""
_TRACED_REQUESTS = 5


class Contender(msgspec.Struct):
    name: str
    devices: list[str]
    emulated: bool
    median: float
    fastest: float
    spread: float | None


class Comparison(msgspec.Struct):
    trivium: Contender
    plain: Contender
    rounds: int
    speedup: float
    """The plain time over Trivium's: the median of each round's ratio."""
    speedup_quartiles: tuple[float, float]
    beyond_noise: bool
    error: float | None
    """`None` if the answers differ in more than rounding."""
    notes: list[str]


def bench(
    model: ModelPath,
    inputs: InputFlags,
    context: ContextFlags,
    tuning: CompileFlags,
    output: Output,
    seconds: Seconds = 5.0,
    trace: Annotated[
        Path | None, option("--trace", value="FILE", help="Write a trace that Perfetto opens.")
    ] = None,
) -> None:
    """Race the tuned model against plain onnxruntime, in interleaved rounds."""
    check_seconds(seconds)
    files.check_writable(trace, model, inputs.archive, tuning.plan, tuning.profile)
    job = Job(context.create(), model, inputs)
    compiled = job.compile(tuning)
    comparison = compare(job, compiled, seconds)
    if trace is not None:
        requests = [compiled.trace() for _ in range(_TRACED_REQUESTS)]
        files.write(trace, trace_format.render(compiled.graph.plan, requests))
    show(comparison, output)
    if trace is not None:
        output.write(f"Wrote {wording.printable(str(trace))}. Open it in Perfetto, or at chrome://tracing.")
    extras = {"made_up_inputs": job.is_made_up, "trace": trace and str(trace)}
    output.document(msgspec.structs.asdict(comparison) | extras)


def check_seconds(seconds: float) -> None:
    if not 0 <= seconds < math.inf:
        raise DataError(f"--seconds is {seconds:g}; expected a number, 0 or more.")


def compare(job: Job, compiled: Compiled, seconds: float) -> Comparison:
    graph, feed, source = compiled.graph, compiled.feed, job.source
    constraints = scheduler_of(graph).tuner.constraints
    with progress.shown(seconds) as clock:
        engine = Reference(constraints.inventory, constraints.compiler(), constraints.settings, (INEXACT,))
        plain = engine.program(source)
        values = [feed[name] for name in plain.model.inputs]
        ours, theirs = graph.run(feed), plain.run(values)
        # A second call may start a compile for other shapes, which would take cores from both contenders.
        graph.run(feed)
        WORKER.wait()
        load = OutsideLoad()
        turns = one_at_a_time(lambda: graph.run(feed)), one_at_a_time(lambda: plain.run(values))
        # Nobody drops out early: the ratio is wanted, and not just the winner.
        rounds = paired(
            turns,
            seconds,
            "racing plain onnxruntime",
            least_rounds=_LEAST_ROUNDS,
            drop_losers=False,
            pause=_PAUSE_SECONDS,
        )
        mine, other = clock.spend(rounds)
    error = max(map(accuracy.error, map(ours.get, source.outputs), theirs), default=0.0)
    lower, middle, upper = statistics.quantiles(
        [them / us for us, them in zip(mine.rounds, other.rounds, strict=True)], method="inclusive"
    )

    def contender(name: str, timing: Timing, subgraphs: Sequence[Subgraph]) -> Contender:
        devices = dict.fromkeys(subgraph.device for subgraph in subgraphs)
        labels, emulated = [device.label for device in devices], any(device.emulated for device in devices)
        return Contender(name, labels, emulated, timing.median, min(timing.rounds), timing.spread)

    engines = " + ".join(dict.fromkeys(each.device.provider for each in plain.plan.subgraphs))
    trivium = contender("trivium", mine, graph.plan.subgraphs)
    notes = [wording.EMULATED] * trivium.emulated
    if error > constraints.tolerance and any(is_random(operation, source) for operation in source.operations):
        notes.append("The model draws random numbers, so no two runs need agree.")
    if load.is_heavy():
        notes.append("Other programs kept the CPU busy, so the timings are unsure.")
    return Comparison(
        trivium,
        contender(f"plain {engines or 'onnxruntime'}", other, plain.plan.subgraphs),
        len(mine.rounds),
        middle,
        (lower, upper),
        mine.beats(other) or other.beats(mine),
        error if math.isfinite(error) else None,
        notes,
    )


def show(comparison: Comparison, output: Output) -> None:
    header = "contender", "median", "fastest", "spread", "runs on"
    rows = [
        (
            c.name,
            *map(wording.duration, (c.median, c.fastest)),
            wording.spread(c.spread),
            ", ".join(c.devices),
        )
        for c in (comparison.trivium, comparison.plain)
    ]
    lower, upper = comparison.speedup_quartiles
    verdict = (
        f"Trivium runs at {comparison.speedup:.2f}x the speed of {comparison.plain.name} "
        f"(middle half of the rounds: {lower:.2f}x to {upper:.2f}x)"
        f"{'' if comparison.beyond_noise else ', which is within the noise'}."
    )
    error = math.inf if comparison.error is None else comparison.error
    answer = f"Its answer {accuracy.describe(error) if error else 'is identical'}."
    lines = [*wording.table(header, rows, header[1:4]), verdict, answer, *comparison.notes]
    output.section(f"Latency over {comparison.rounds} interleaved rounds", lines)
