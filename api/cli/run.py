"""`trivium run`: one request."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from trivium import options
from trivium.cli import files
from trivium.cli.flags import CompileFlags, ContextFlags, InputFlags, ModelPath, option
from trivium.cli.job import Job
from trivium.cli.output import Output
from trivium.graph.model import ValueType
from trivium.options import TuningKeywords
from trivium.reports import wording


def run(
    model: ModelPath,
    inputs: InputFlags,
    context: ContextFlags,
    tuning: CompileFlags,
    output: Output,
    path: Annotated[
        Path | None, option("--output", "-o", value="FILE", help="Save the outputs, as an .npz file.")
    ] = None,
) -> None:
    """Run a model once, and show or save its outputs."""
    files.check_writable(path, model, inputs.archive, tuning.plan, tuning.profile)
    job = Job(context.create(), model, inputs)
    if path is not None:
        files.check_single(path, len(set(job.source.outputs)))
    # One request never repays tuning, so it takes the best plan at hand unless a budget says otherwise.
    compiled = job.compile(
        tuning, any_shape=True, background="budget" not in options.given(vars(tuning), TuningKeywords)
    )
    start = time.perf_counter()
    values = compiled.run()
    seconds = time.perf_counter() - start
    if path is not None:
        files.write_arrays(path, values)

    arrays = dict(pair for name, value in values.items() for pair in files.flatten(name, value))
    summaries = {name: _summary(array) for name, array in arrays.items()}
    used = list(dict.fromkeys(subgraph.device for subgraph in compiled.graph.plan.subgraphs))
    header = "output", "type", "min", "max", "mean", "not finite"
    rows = [
        (
            name,
            str(ValueType.of(arrays[name])),
            *(_number(each[key]) for key in ("min", "max", "mean")),
            _number(each["not_finite"] or None),
        )
        for name, each in summaries.items()
    ]
    where = ", ".join(device.label for device in used) or "the host, with nothing left to compute,"
    output.write(f"Ran on {where} in {wording.duration(seconds)}.")
    output.write("\n".join(f"  {line}" for line in wording.table(header, rows, header[2:])))
    if path is not None:
        output.write(f"Wrote {wording.printable(str(path))}.")
    output.document(
        {
            "kinds": compiled.graph.devices,
            "devices": [{"id": d.id, "kind": d.kind, "emulated": d.emulated} for d in used],
            "made_up_inputs": job.is_made_up,
            "seconds": seconds,
            "outputs": summaries,
            "file": path and str(path),
        }
    )


def _summary(array: np.ndarray) -> dict[str, Any]:
    """The range and the mean are those of the finite values."""
    is_text = array.dtype.kind in "OU"
    summary: dict[str, Any] = {"dtype": "string" if is_text else array.dtype.name, "shape": array.shape}
    summary |= {"min": None, "max": None, "mean": None, "not_finite": 0}
    if is_text or array.dtype.kind == "c":
        return summary
    numbers = array if files.is_standard(array.dtype) else array.astype(np.float32)
    finite = numbers[np.isfinite(numbers)]
    if finite.size:
        with np.errstate(over="ignore"):
            mean = float(finite.mean(dtype=np.float64))
        summary |= {"min": finite.min().item(), "max": finite.max().item(), "mean": mean}
    return summary | {"not_finite": array.size - finite.size}


def _number(value: float | None) -> str:
    return wording.ABSENT if value is None else f"{value:.4g}" if isinstance(value, float) else f"{value:d}"
