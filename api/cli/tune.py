"""`trivium tune`: find a plan and save it, for this machine or from another's profile."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np

from trivium.cli import files
from trivium.cli.flags import CompileFlags, ContextFlags, InputFlags, ModelPath, option
from trivium.cli.job import Job
from trivium.cli.output import Output
from trivium.graph.errors import DataError
from trivium.partitioner import plan_file
from trivium.profiles.profile import Profile
from trivium.reports import text, wording
from trivium.reports.explanation import describe
from trivium.tuner.evidence import Outcome
from trivium.tuner.offline import plan_from_profile
from trivium.tuner.options import CompileOptions


def tune(
    model: ModelPath,
    inputs: InputFlags,
    context: ContextFlags,
    tuning: CompileFlags,
    output: Output,
    path: Annotated[Path | None, option("--output", "-o", value="FILE", help="Save the plan.")] = None,
) -> None:
    """Find the best plan and save it. With --profile, that machine's hardware need not be here."""
    files.check_writable(path, model, inputs.archive, tuning.profile)
    job = Job(context.create(), model, inputs)
    if tuning.profile is None:
        outcome = job.compile(tuning).graph._outcome()
    else:
        outcome = _from_profile(job, inputs, tuning, Profile.load(tuning.profile))
    if path is not None:
        plan_file.save(path, outcome.saved())
    explanation = describe(outcome)
    output.write(text.render(explanation, only=("Plan", "Devices", "Notes", "Race", "Subgraphs", "Cuts")))
    if path is None:
        output.write("\nTo save it, add -o plan.json.")
    else:
        output.write(
            f"\nWrote {wording.printable(str(path))}. Apply it with --plan, or compile(model, plan=)."
        )
    output.document(explanation)


def _from_profile(job: Job, inputs: InputFlags, tuning: CompileFlags, profile: Profile) -> Outcome:
    if tuning.plan is not None:
        raise DataError("--plan fixes every placement, so it cannot be given with --profile. Drop one.")
    sizes = job.shapes if inputs.shapes else None
    if job.given is not None:
        sizes = {name: value.shape for name, value in job.given.items() if isinstance(value, np.ndarray)}
    options = CompileOptions(tuning.tolerance, tuning.pins(), tuning.budget, profile)
    return plan_from_profile(job.source, job.context._inventory.options, options, job.context._cache, sizes)
