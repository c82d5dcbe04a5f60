"""Users' whole scripts, with the one-line swap and without: time, peak memory and answers.

Each script is a process of its own, timed from its start to its exit. Trivium's cache is empty ("cold"), as
the same script left it ("warm"), or as a process left it that tuned each session fully ("tuned").
"""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import harness
import suite

CACHES = ("cold", "warm", "tuned")
TIME = (1.15, 0.4)
MEMORY = (1.2, 80)
"""The factor on plain onnxruntime's figure, and the seconds or megabytes on top, that Trivium may take."""

SWAP = "import trivium\ntrivium.replace_onnxruntime()\n"
TUNE = """
import gc
for session in [each for each in gc.get_objects() if isinstance(each, trivium.InferenceSession)]:
    session.graph.tune()
"""
# As `harness.peak_resident`, which a script cannot import without adding to its own time and memory.
REPORT = """
import resource
np.savez(sys.argv[2], *answers)
own = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print((own + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024 / 1e6)
"""


@dataclass(frozen=True)
class Script:
    prepare: Callable[[Path], object]
    """Writes the script's inputs to a folder, and returns its argument."""
    text: str
    """Reads `argument`, and leaves a list of arrays in `answers`."""


def prepare_minilm(folder):
    """Forty batches of eight sentences, each padded to its longest, and no two of one length."""
    sentences, batches = suite.sentences(4000), {}
    for start in range(0, len(sentences), 8):
        rows = sentences[start : start + 8]
        length = max(row["input_ids"].size for row in rows)
        if len(batches) < 40:
            batches[length] = {
                name: np.concatenate(
                    [np.pad(row[name], [(0, 0), (0, length - row[name].size)]) for row in rows]
                )
                for name in rows[0]
            }
    feeds = [{name: array.tolist() for name, array in batch.items()} for batch in batches.values()]
    return {"model": str(suite.SUITE["minilm"].path), "batches": feeds}


def prepare_resnet(folder):
    np.savez(folder / "image.npz", **suite.SUITE["resnet50"].inputs())
    return {"model": str(suite.SUITE["resnet50"].path), "inputs": str(folder / "image.npz")}


def prepare_pages(folder):
    """Two pages of different sizes, with lines of Python's copyright notice on them."""
    import rapidocr_onnxruntime  # noqa: F401 - Without it, the script is not measurable.
    from PIL import Image, ImageDraw

    lines = [line for line in str(copyright).splitlines() if line]
    for name, size, count in (("first.png", (1000, 700), 8), ("second.png", (900, 400), 4)):
        page = Image.new("RGB", size, "white")
        ImageDraw.Draw(page).multiline_text(
            (30, 30), "\n".join(lines[:count]), "black", spacing=40, font_size=26
        )
        page.save(folder / name)
    return [str(folder / "first.png"), str(folder / "second.png")]


def prepare_pipeline(folder):
    """A scaler and a random forest, on made-up rows."""
    from skl2onnx import to_onnx
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows, labels = make_classification(2000, n_informative=8, n_classes=3, random_state=0)
    rows = rows.astype(np.float32)
    pipeline = make_pipeline(StandardScaler(), RandomForestClassifier(random_state=0)).fit(rows, labels)
    (folder / "pipeline.onnx").write_bytes(to_onnx(pipeline, rows[:1], target_opset=18).SerializeToString())
    np.save(folder / "rows.npy", rows[:1000])
    return {"model": str(folder / "pipeline.onnx"), "rows": str(folder / "rows.npy")}


SCRIPTS = {
    "minilm": Script(
        prepare_minilm,
        """
import onnxruntime
session = onnxruntime.InferenceSession(argument["model"])
feeds = ({name: np.array(rows) for name, rows in batch.items()} for batch in argument["batches"])
answers = [session.run(None, feed)[0].mean(axis=1) for feed in feeds]
""",
    ),
    "resnet50": Script(
        prepare_resnet,
        """
import onnxruntime
session = onnxruntime.InferenceSession(argument["model"])
answers = session.run(None, dict(np.load(argument["inputs"])))
""",
    ),
    "rapidocr": Script(
        prepare_pages,
        """
from rapidocr_onnxruntime import RapidOCR
reader = RapidOCR()
answers = [np.array(column) for page in argument for column in zip(*reader(page)[0])]
""",
    ),
    "scikit-learn": Script(
        prepare_pipeline,
        """
import onnxruntime
session = onnxruntime.InferenceSession(argument["model"])
labels, odds = session.run(None, {"X": np.load(argument["rows"])})
answers = [labels, np.array([list(row.values()) for row in odds])]
""",
    ),
}


class Launcher:
    """Runs one script in each of its forms, and keeps the peak memory and the answers of every run."""

    def __init__(self, script, folder):
        self._script, self._folder = script, folder
        (folder / "argument.json").write_text(json.dumps(script.prepare(folder)))
        self.peaks, self.answers = defaultdict(list), defaultdict(list)

    def launch(self, form, ending=""):
        """`form` is "plain", or the state of the cache."""
        cache, result = self._folder / form, self._folder / "answers.npz"
        if form == "cold":
            shutil.rmtree(cache, ignore_errors=True)
        start = "import json, sys\nimport numpy as np\nargument = json.load(open(sys.argv[1]))\n"
        text = start + SWAP * (form != "plain") + self._script.text + ending + REPORT
        command = [sys.executable, "-c", text, self._folder / "argument.json", result]
        environment = {**os.environ, "TRIVIUM_CACHE_DIR": str(cache)}
        output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
        self.peaks[form].append(float(output.splitlines()[-1]))
        with np.load(result) as answers:
            self.answers[form].append(list(answers.values()))


def measure(report, name, launcher, caches, rounds):
    forms = ["plain", *caches]
    for form in forms:
        launcher.launch(form, TUNE * (form == "tuned"))
    launcher.peaks.clear()
    contenders = {form: partial(launcher.launch, form) for form in forms}
    times = harness.interleave(contenders, rounds, seconds=0, calls=1, warm_up=False)
    expected = launcher.answers["plain"][0]
    for cache in caches:
        for figure, rounds, (factor, extra), unit in (
            ("time", times, TIME, "s"),
            ("peak memory", launcher.peaks, MEMORY, "MB"),
        ):
            plain = statistics.median(rounds["plain"])
            estimate = harness.median(rounds[cache])
            note = f"{estimate.value / plain:.2f}× onnxruntime's {plain:.3g} {unit}"
            report.add(
                f"{name}, {cache}: {figure}", estimate, unit=unit, at_most=plain * factor + extra, note=note
            )
        errors = [
            harness.error(answers, expected) if len(answers) == len(expected) else math.inf
            for answers in launcher.answers[cache]
        ]
        report.add(f"{name}, {cache}: error", max(errors), unit="", at_most=1e-4)


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    report = harness.Report("Whole scripts", arguments.json)
    for name in arguments.scripts:
        if sys.platform != "linux":
            report.unmeasurable(name, "peak memory is read from Linux's /proc")
            continue
        with tempfile.TemporaryDirectory(prefix="trivium-benchmark-") as folder:
            try:
                launcher = Launcher(SCRIPTS[name], Path(folder))
            except ImportError as error:
                report.unmeasurable(name, f"{error}. Install the extra `bench`.")
                continue
            measure(report, name, launcher, arguments.caches, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
