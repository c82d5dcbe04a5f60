"""Options are declared once, and the environment gives defaults for some."""

import dataclasses
import inspect
from pathlib import Path

import pytest

import trivium
from tests.graphs import assert_right, normal, perceptron
from trivium import options
from trivium.tuner.options import CompileOptions, ContextOptions

MODEL = perceptron(1, 4, 8)


def test_every_checked_field_is_a_keyword_that_help_shows_and_the_docs_describe():
    fields = {field.name for each in (ContextOptions, CompileOptions) for field in dataclasses.fields(each)}
    assert fields - {"adopted"} == options.NAMES - {"samples", "custom_operators", "gpu_device", "adapter"}
    assert inspect.signature(trivium.compile).parameters.keys() == {"model", *options.NAMES}
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in options.NAMES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("call", [trivium.compile, trivium.create_context().compile, trivium.create_context])
def test_an_unknown_option_is_a_type_error(call):
    with pytest.raises(TypeError, match="'bugdet'"):
        call(*[MODEL] * (call is not trivium.create_context), bugdet=3)


def test_the_environment_gives_defaults_that_the_caller_outranks(made_up, monkeypatch):
    made_up()
    variables = {"DEVICES": " madeup , cpu ", "PREFER": "madeup", "BUDGET": "0", "TOLERANCE": "2e-3"}
    for name, value in variables.items():
        monkeypatch.setenv(f"TRIVIUM_{name}", value)
    graph = trivium.compile(MODEL)
    assert graph.devices == ["gpu"] and "tolerance 0.002" in graph.explain()
    assert options.compile_options({}).budget == 0 and options.compile_options({"budget": 5}).budget == 5
    graph = trivium.compile(MODEL, prefer="onnxruntime", tolerance=1e-5)
    assert graph.devices == ["cpu"] and "tolerance 1e-05" in graph.explain()


def test_an_empty_variable_is_no_default(monkeypatch):
    for name in ("DEVICES", "PREFER", "BUDGET", "TOLERANCE"):
        monkeypatch.setenv(f"TRIVIUM_{name}", " ")
    assert options.from_environment() == {}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("BUDGET", "30s", "TRIVIUM_BUDGET is '30s'"),
        ("BUDGET", "-1", "TRIVIUM_BUDGET.*0 or more"),
        ("TOLERANCE", "nan", "TRIVIUM_TOLERANCE"),
        ("DEVICES", "cuda", "TRIVIUM_DEVICES names 'cuda'"),
        ("PREFER", "gpu,npu", "TRIVIUM_PREFER names 'gpu,npu'"),
    ],
)
def test_a_mistaken_variable_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(f"TRIVIUM_{name}", value)
    with pytest.raises(trivium.DataError, match=message):
        trivium.compile(MODEL)


def test_compile_takes_an_adapter(gpu, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    adapter = trivium.create_context(emulate=True, devices=["wgpu"]).gpu_device.adapter
    graph = trivium.compile(MODEL, adapter=adapter, budget=0)
    assert graph.devices == ["gpu"]
    assert_right(graph, MODEL, {"x": normal(4, 8)})
