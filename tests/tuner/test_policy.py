"""The manual's table of thresholds says what the code does."""

import re
from pathlib import Path

import pytest

from trivium.tuner import policy

UNITS = {"": 1, "%": 0.01, "s": 1, "µs": 1e-6, "MiB": 2**20, "GiB": 2**30}


def test_the_table_of_thresholds_is_true():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\|.*\| ([\d.e-]+) ?(\S*) \| `([A-Z_]+)` \|$", page)
    assert len(rows) == len(re.findall(r"(?m)\| `[A-Z_]+` \|$", page)) > 20
    listed = {name: float(number) * UNITS[unit] for number, unit, name in rows}
    assert listed == pytest.approx({name: getattr(policy, name) for name in listed})
