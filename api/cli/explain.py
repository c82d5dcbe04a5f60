"""`trivium explain`: what runs where and why."""

from __future__ import annotations

from pathlib import Path, PurePath
from typing import Annotated

from trivium.cli import files
from trivium.cli.flags import CompileFlags, ContextFlags, InputFlags, ModelPath, option
from trivium.cli.job import Job
from trivium.cli.output import Output, notice
from trivium.reports import page, text


def explain(
    model: ModelPath,
    inputs: InputFlags,
    context: ContextFlags,
    tuning: CompileFlags,
    output: Output,
    operations: Annotated[
        bool, option("--operations", help="List every operation, subgraph and cut, however many.")
    ] = False,
    html: Annotated[
        Path | None, option("--html", value="FILE", help="Also write a self-contained web page.")
    ] = None,
) -> None:
    """Show what runs where and why: the race, the cuts, and each operation's reason."""
    files.check_writable(html, model, inputs.archive, tuning.plan, tuning.profile)
    job = Job(context.create(), model, inputs)
    compiled = job.compile(tuning)
    explanation = compiled.explanation(traced=True)
    if job.is_made_up:
        explanation.notes.append("The inputs were made up.")
    if html is not None:
        files.write(html, page.render(explanation, PurePath(model).name))
    output.write(text.render(explanation, operations=operations))
    output.document(explanation)
    if html is not None:
        notice(f"Wrote {html}.")
