"""Install the last commit from a wheel and from a git URL, and check `trivium run` against onnxruntime.

Each goes into a fresh environment outside the checkout, with dependencies resolved as a user's would be.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np

import harness
import peers
from suite import SUITE

CHECKOUT = Path(__file__).resolve().parents[1]
PIP_OPTIONS = ("--quiet", "--disable-pip-version-check")


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)


def install(folder, source):
    """Makes an environment with Trivium in it, and returns its `trivium` command."""
    harness.progress(f"Installing from the {source}")
    place = folder / source.replace(" ", "-")
    venv.create(place, with_pip=True)
    scripts = place / ("Scripts" if sys.platform == "win32" else "bin")
    requirement = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run(folder, scripts / "pip", "wheel", *PIP_OPTIONS, "--no-deps", "--wheel-dir", "dist", requirement)
        requirement = next(folder.glob("dist/*.whl"))
    run(folder, scripts / "pip", "install", *PIP_OPTIONS, "--no-compile", requirement)
    return scripts / "trivium"


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--budget", default="30", help="seconds for tuning each model")
    arguments = parser.parse_args()
    report = harness.Report("Installed outside the checkout", arguments.json)
    with tempfile.TemporaryDirectory(prefix="trivium-benchmark-") as name, harness.empty_cache():
        folder = Path(name)
        commands = {source: install(folder, source) for source in ("wheel", "git URL")}
        for entry in map(SUITE.get, arguments.models):
            # The installations share a cache: the first tunes, and the second applies its plan to new inputs.
            for seed, (source, command) in enumerate(commands.items()):
                inputs = entry.inputs(seed)
                np.savez(folder / "in.npz", **inputs)
                flags = ["--inputs", "in.npz", "--output", "out.npz"]
                if source == "wheel":
                    flags += ["--budget", arguments.budget]
                run(folder, command, "run", entry.path, *flags)
                with np.load(folder / "out.npz") as outputs:
                    error = harness.error(dict(outputs), peers.plain_onnxruntime(entry.path)(inputs))
                (folder / "out.npz").unlink()
                report.add(f"{entry.name}, from the {source}: error", error, unit="", at_most=1e-4)
    report.finish()


if __name__ == "__main__":
    main()
