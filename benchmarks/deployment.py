"""A plan from `trivium profile` and `trivium tune --profile`, against the one that is tuned in place."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import harness
import trivium
from suite import SUITE


def command(*arguments):
    subprocess.run(
        [sys.executable, "-m", "trivium", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tolerance", type=float, help="for both plans")
    parser.add_argument("--budget", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    report = harness.Report("Deployment from a profile", arguments.json)
    for name in arguments.models:
        path, feed = SUITE[name].path, SUITE[name].inputs()
        with harness.empty_cache(), tempfile.TemporaryDirectory() as folder:
            inputs, profile, plan = (
                Path(folder, each) for each in ("inputs.npz", "profile.json", "plan.json")
            )
            np.savez(inputs, **feed)
            flags = ["--inputs", inputs, *["--tolerance", arguments.tolerance] * bool(arguments.tolerance)]
            command("profile", path, *flags, "--budget", arguments.budget, "-o", profile)
            command("tune", path, *flags, "--profile", profile, "-o", plan)
            graphs = {
                "deployed": trivium.compile(path, plan=plan, samples=feed),
                "in place": trivium.compile(
                    path, samples=feed, tolerance=arguments.tolerance, budget=arguments.budget
                ),
            }
            times = harness.interleave(
                {n: partial(each.run, feed) for n, each in graphs.items()}, arguments.rounds
            )
            note = " against ".join(each.statistics().plans[-1].name for each in graphs.values())
            report.add(f"{name}: time / in place", harness.ratio(*times.values()), at_most=1.05, note=note)
    report.finish()


if __name__ == "__main__":
    main()
