"""docs/operators.md says what the code does. `python -m docs.operator_table` writes it afresh."""

import pytest

from docs import operator_table
from trivium.providers import registry
from trivium.providers.wgpu.operators.table import OPERATORS

PAGE = operator_table.PAGE.read_text(encoding="utf-8")


def test_every_wgpu_operator_is_on_the_page():
    assert [name for name in OPERATORS if f"`{name}`" not in PAGE] == []


def test_the_page_is_current():
    if operator_table.versions() not in PAGE:
        pytest.skip("the page was written with other versions of the engines")
    if any(
        each.kind == "npu" and not each.emulated for each in registry.discover(True, ["openvino"]).devices
    ):
        pytest.skip("a real NPU takes the stand-in's place")
    assert operator_table.render() == PAGE
