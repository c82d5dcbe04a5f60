"""`trivium tune`: find a plan and save it, for this machine or from another's profile."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np

from trivium.cli import files
from trivium.cli.flags import CompileFlags, ContextFlags, InputFlags, ModelPath, option
from trivium.cli.job import Job
from trivium.cli.output import Output
from trivium.compiled import scheduler_of
from trivium.context import inventory_of
from trivium.graph.errors import DataError
from trivium.options import compile_options
from trivium.partitioner import plan_file
from trivium.profiles.cache import Cache
from trivium.reports import text, wording
from trivium.reports.explanation import describe
from trivium.tuner.offline import plan_from_profile
from trivium.tuner.report import PlanReport


def tune(
    model: ModelPath,
    inputs: InputFlags,
    context: ContextFlags,
    tuning: CompileFlags,
    output: Output,
    path: Annotated[Path | None, option("--output", "-o", value="FILE", help="Save the plan.")] = None,
) -> None:
    """Find the best plan and save it. With --profile, that machine's hardware need not be here."""
    files.check_writable(path, model, inputs.archive, inputs.samples, tuning.profile)
    job = Job(context.create(), model, inputs)
    if tuning.profile is None:
        scheduler = scheduler_of(job.compile(tuning).graph)
        report, saved = scheduler.report(), scheduler.saved_plan
    else:
        report = _from_profile(job, inputs, tuning)
        saved = report.saved
    if path is not None:
        plan_file.save(path, saved())
    explanation = describe(report)
    output.write(
        text.render(
            explanation,
            only=("Plan", "Devices", "Notes", "Race", "Speed against accuracy", "Subgraphs", "Cuts"),
        )
    )
    if path is None:
        output.write("\nTo save it, add -o plan.json.")
    else:
        output.write(
            f"\nWrote {wording.printable(str(path))}. Apply it with --plan, or compile(model, plan=)."
        )
    output.document(explanation)


def _from_profile(job: Job, inputs: InputFlags, tuning: CompileFlags) -> PlanReport:
    if tuning.plan is not None:
        raise DataError("--plan fixes every placement, so it cannot be given with --profile. Drop one.")
    sizes = job.shapes if inputs.shapes else None
    if job.given is not None:
        sizes = {name: value.shape for name, value in job.given.items() if isinstance(value, np.ndarray)}
    options = compile_options(tuning.keywords())
    return plan_from_profile(job.source, inventory_of(job.context).options, options, Cache(), sizes)
