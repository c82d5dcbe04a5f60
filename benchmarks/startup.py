"""A cold compile against its budget, and a second process's first answer against plain OpenVINO's."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import harness
from suite import SUITE

DEFAULT_BUDGET = 30.0

# Whole programs, as short as a user's, so that each pays for its own imports and no others.
PROGRAM = """
import sys, time, numpy
{imports}
model, inputs = sys.argv[1], dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
run = {load}
print(time.perf_counter() - start)
run(inputs)
"""


def program(engine, budget):
    if engine != "trivium":
        return PROGRAM.format(imports=f"import peers, {engine}", load=f"peers.plain_{engine}(model)")
    option = "" if budget is None else f", budget={budget}"
    return PROGRAM.format(
        imports="from trivium import compile", load=f"compile(model, samples=[inputs]{option}).run"
    )


def launch(text, model, inputs):
    """Runs a program to its end, and returns the seconds that it took to load the model."""
    command = [sys.executable, "-c", text, model, inputs]
    result = subprocess.run(command, cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE)
    return float(result.stdout.splitlines()[-1])


def measure(report, entry, folder, budget, rounds):
    inputs = Path(folder, f"{entry.name}.npz")
    np.savez(inputs, **entry.inputs())
    start = {
        engine: partial(launch, program(engine, budget), entry.path, inputs)
        for engine in ("trivium", "openvino", "onnxruntime")
    }
    with harness.empty_cache():
        in_flight = max(start["onnxruntime"](), start["openvino"]())
        allowed = DEFAULT_BUDGET if budget is None else budget
        note = f"a budget of {allowed:g} s, plus {in_flight:.2f} s for one engine compile in flight"
        cold = start["trivium"]()
        report.add(f"{entry.name}: cold compile", cold, unit="s", at_most=allowed + in_flight, note=note)
        del start["onnxruntime"]
        times = harness.interleave(start, rounds, seconds=0, calls=1, warm_up=False)
    note = ", ".join(f"{engine} {statistics.median(each):.2f} s" for engine, each in times.items())
    ratio = harness.ratio(times["trivium"], times["openvino"])
    report.add(f"{entry.name}: second process / OpenVINO's", ratio, at_most=1.2, note=note)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--budget", type=float, help=f"seconds for tuning; default {DEFAULT_BUDGET:g}")
    arguments = parser.parse_args()
    report = harness.Report("Start-up, imports included", arguments.json)
    with tempfile.TemporaryDirectory(prefix="trivium-benchmark-") as folder:
        for name in arguments.models:
            measure(report, SUITE[name], folder, arguments.budget, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
