"""The WebNN examples run, and print what they promise."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_builder(run):
    output = run("webnn_builder")
    assert "add up to 1.000" in output and "'stem': " in output and "agrees: True" in output


def test_the_frame_pipeline(run, gpu):
    expected = [f"a square of side {side} has {4 * side - 4} edge pixels" for side in (10, 20, 30)]
    assert run("gpu_frame_pipeline").splitlines()[1:] == expected


def test_on_the_gpu(run, gpu, monkeypatch):
    monkeypatch.setenv("TRIVIUM_EMULATE", "1")
    assert run("custom_operator").count("on the gpu; correct: True") == 2
    assert "the large model on ['gpu']; its centre pixel is 1.00" in run("choose_fallback")


def test_without_an_accelerator(run, monkeypatch):
    monkeypatch.setattr("trivium.tuner.inventory.Inventory.allows", lambda _, device: device.kind == "cpu")
    assert run("custom_operator").count("on the cpu; correct: True") == 2
    assert "the small model on ['cpu']; its centre pixel is 1.00" in run("choose_fallback")
