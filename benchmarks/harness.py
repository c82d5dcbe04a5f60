"""What every benchmark shares: options, interleaved timing, ratios with their spread, and the report.

arguments = harness.parser(__doc__).parse_args()
report = harness.Report("Latency", arguments.json)
times = harness.interleave({"ours": ours, "peer": peer})
report.add("time / peer's", harness.ratio(times["ours"], times["peer"]), at_most=1.05)
report.finish()
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import psutil

from suite import SUITE

PAUSE = 0.1
"""Seconds between engines, for the idle threads of the one before to stop spinning."""


def parser(description: str | None, models: bool = True) -> argparse.ArgumentParser:
    """A parser with `--json` and, unless `models` is false, `--models`, which gives names in the suite."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--json", action="store_true", help="print the report as JSON")
    if models:
        result.add_argument(
            "--models", nargs="+", choices=SUITE, default=list(SUITE), metavar="NAME", help=", ".join(SUITE)
        )
    return result


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def empty_cache() -> Iterator[Path]:
    """Gives Trivium, here and in child processes, a cache that starts empty and is then removed."""
    before = os.environ.get("TRIVIUM_CACHE_DIR")
    with tempfile.TemporaryDirectory(prefix="trivium-benchmark-", ignore_cleanup_errors=True) as folder:
        os.environ["TRIVIUM_CACHE_DIR"] = folder
        try:
            yield Path(folder)
        finally:
            if before is None:
                del os.environ["TRIVIUM_CACHE_DIR"]
            else:
                os.environ["TRIVIUM_CACHE_DIR"] = before


def in_fresh_process(script: str | Path, *arguments: object):
    """Runs a script and returns the JSON value on the last line of its output."""
    command = [sys.executable, str(script), *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def peak_resident(pid=None):
    """The most bytes that a process, this one by default, has had resident. macOS tells only of this one."""
    if sys.platform == "win32":
        return psutil.Process(pid).memory_info().peak_wset
    if sys.platform == "linux":
        # There, getrusage would start from the parent's peak.
        return 1024 * int(Path(f"/proc/{pid or 'self'}/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if pid is None else None


def resident(process: psutil.Process | None = None) -> int:
    """Resident bytes of a process, this one by default, together with its descendants."""
    process = process or psutil.Process()
    total = 0
    # A process that ends while it is being counted holds nothing.
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += member.memory_info().rss
    return total


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    seconds: float = 0.25,
    calls: int = 3,
    warm_up: bool = True,
) -> dict[str, list[float]]:
    """Seconds a call, by contender and round. Taking turns exposes all of them to the same drift.

    A turn is a pause, an untimed call if `warm_up`, then at least `calls` calls and `seconds` seconds, of
    which the median counts. Each round starts with another contender.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            call = contenders[name]
            time.sleep(PAUSE)
            if warm_up:
                call()
            turn = []
            end = time.perf_counter() + seconds
            while len(turn) < calls or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return times


class Estimate(NamedTuple):
    """A figure, with the lower and upper quartiles of the same figure taken round by round."""

    value: float
    low: float
    high: float


def _estimate(value: float, by_round: Sequence[float]) -> Estimate:
    low, high = np.percentile(by_round, [25, 75])
    return Estimate(value, float(low), float(high))


def median(rounds: Sequence[float], scale: float = 1.0) -> Estimate:
    return _estimate(statistics.median(rounds) * scale, np.multiply(rounds, scale).tolist())


def ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """The ratio of the medians of two contenders' rounds."""
    return _estimate(statistics.median(above) / statistics.median(below), np.divide(above, below).tolist())


def geometric_mean(estimates: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(statistics.geometric_mean, zip(*estimates, strict=True)))


def error(outputs: Mapping[str, np.ndarray] | Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference over the largest expected value, on the worst output.

    Another shape or type, a NaN, or any difference in an output that is not float is an infinite error.
    """
    worst = 0.0
    for got, wanted in zip(
        outputs.values() if isinstance(outputs, Mapping) else outputs, expected, strict=True
    ):
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            return math.inf
        if np.array_equal(got, wanted):
            continue
        scale = float(np.abs(wanted).max()) if wanted.dtype.kind == "f" else 0.0
        difference = float(np.abs(got.astype(np.float64) - wanted).max())
        if not scale > 0 or math.isnan(difference):
            return math.inf
        worst = max(worst, difference / scale)
    return worst


def machine() -> dict[str, object]:
    """What a reader needs to know to judge figures taken here."""
    processor = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(
            (x.partition(":")[2].strip() for x in lines if x.startswith("model name")), processor
        )
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    return {
        "processor": processor,
        "cores": psutil.cpu_count(logical=False),
        "threads": psutil.cpu_count(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{
            name: installed[name]
            for name in ("trivium", "onnxruntime", "openvino", "wgpu")
            if name in installed
        },
    }


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    value: float | None
    unit: str = ""
    spread: tuple[float, float] | None = None
    target: str = ""
    verdict: str = ""
    """`met`, `missed`, `not measurable`, or empty where there is no target."""
    note: str = ""
    emulated: bool = False


class Report:
    """Figures beside their targets, printed as a table or as JSON."""

    def __init__(self, title: str, as_json: bool = False) -> None:
        self.title = title
        self.as_json = as_json
        self.figures: list[Figure] = []

    def add(
        self,
        name: str,
        value: float | Estimate,
        *,
        unit: str = "×",
        at_most: float | None = None,
        at_least: float | None = None,
        note: str = "",
        emulated: bool = False,
    ) -> None:
        """Record a figure. Set `emulated` if a stand-in took part in it."""
        number, spread = (value.value, value[1:]) if isinstance(value, Estimate) else (float(value), None)
        bounds = [(sign, bound) for sign, bound in (("≥", at_least), ("≤", at_most)) if bound is not None]
        target = ", ".join(f"{sign} {_quantity(bound, unit)}" for sign, bound in bounds)
        met = (at_most is None or number <= at_most) and (at_least is None or number >= at_least)
        verdict = ("met" if met else "missed") if bounds else ""
        self.figures.append(Figure(name, number, unit, spread, target, verdict, note, emulated))
        progress(f"  {name}: {_quantity(number, unit)} {verdict}")

    def unmeasurable(self, name: str, reason: str) -> None:
        """Record a target that this machine cannot test. It counts as neither met nor missed."""
        self.figures.append(Figure(name, None, verdict="not measurable", note=reason))

    def finish(self) -> NoReturn:
        """Print the report and exit, with status 1 if a target was missed."""
        if self.as_json:
            figures = [dataclasses.asdict(figure) for figure in self.figures]
            for figure in figures:
                if figure["value"] is not None and not math.isfinite(figure["value"]):
                    figure["value"] = None  # JSON has no infinity.
            print(json.dumps({"benchmark": self.title, "machine": machine(), "figures": figures}, indent=2))
        else:
            self._print_table()
        sys.exit(int(any(figure.verdict == "missed" for figure in self.figures)))

    def _print_table(self) -> None:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table("figure", "value", "quartiles", "target", "verdict", "note", box=box.MARKDOWN)
        for figure in self.figures:
            table.add_row(
                Text(figure.name + (" (emulated)" if figure.emulated else "")),
                "" if figure.value is None else _quantity(figure.value, figure.unit),
                " to ".join(_quantity(end, "") for end in figure.spread or ()),
                figure.target,
                Text(figure.verdict, {"met": "green", "missed": "bold red"}.get(figure.verdict, "")),
                Text(figure.note),
            )
        console = Console(width=None if sys.stdout.isatty() else 240, highlight=False)
        console.print(Text(self.title, "bold"))
        console.print(Text(", ".join(f"{key}: {value}" for key, value in machine().items())))
        console.print(table)


def _quantity(number: float, unit: str) -> str:
    digits = f"{number:,.0f}" if abs(number) >= 100 else f"{number:.{4 if 1 <= number < 2 else 3}g}"
    return digits + (unit if unit in ("", "×", "%") else f" {unit}")
