"""Engines' other settings race too, and accuracy has the last word."""

import random
from itertools import pairwise, product

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, perceptron
from tests.inspecting import explanation, outcomes
from trivium.compiled import scheduler_of
from trivium.providers import shortcutting
from trivium.providers.interface import Settings
from trivium.tuner.candidates.precision import best_runs

CHAIN = parse(
    "g (float[256, 1024] v0) => (float[256, 1024] v16) {"
    + " ".join(f"v{i + 1} = {'Pow(v8, ten)' if i == 8 else f'Abs(v{i})'}" for i in range(16))
    + "}",
    ten=np.float32(10),
)
INPUTS = {"v0": normal(256, 1024)}
FIRST_ROW = parse(
    """g (float[1, 2048, 256] x) => (float[1, 256] y) {
        a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, w)  y = Gather<axis = 1>(c, first)
    }""",
    w=normal(256, 256, scale=1 / 16),
    first=0,
)


def test_a_shortcut_wins_and_survives_in_a_saved_plan(cache_dir, tmp_path):
    model = FIRST_ROW
    graph = trivium.compile(model, devices=["cpu"])
    assert "narrow=on" in graph.explain()
    graph.save_plan(tmp_path / "plan.json")
    again = trivium.compile(model, plan=tmp_path / "plan.json")
    assert ("narrow", "on") in again.plan.subgraphs[0].settings.options
    assert_right(again, model, {"x": normal(1, 2048, 256, seed=3)})


def test_a_profile_carries_a_shortcut_to_the_plan(cache_dir, tmp_path):
    context, path = (
        trivium.create_context(devices=["onnxruntime:cpu", "openvino:cpu"]),
        tmp_path / "profile.json",
    )
    path.write_text(scheduler_of(context.compile(FIRST_ROW)).report().profile.dumps())
    assert ("narrow", "on") in context.compile(FIRST_ROW, profile=path).plan.subgraphs[0].settings.options
    placement = context.compile(
        FIRST_ROW, profile=path, pin={"b_op": "openvino", "c_op": "onnxruntime"}
    ).plan.placement
    assert (placement["b_op"].provider, placement["c_op"].provider) == ("openvino", "onnxruntime")


def test_no_shortcut_races_on_a_sample_that_would_not_check_it(cache_dir):
    sample = {"x": np.full((1, 2048, 256), np.nan, np.float32)}
    assert "narrow" not in trivium.compile(FIRST_ROW, devices=["onnxruntime"], samples=[sample]).explain()


def test_other_settings_keep_a_lower_precision(made_up):
    gpu = made_up(precisions=("f32", "f16"))
    gpu.variants = lambda device, model: [Settings(options=(("hasty", "on"),))]
    gpu.seconds = lambda operation, precision: 2e-3 if precision == "f32" else 5e-4
    graph = trivium.compile(CHAIN, devices=["madeup"], samples=[INPUTS], tolerance=1e-2)
    times = {entry.label: entry.measured for entry in explanation(graph).race}
    assert times["madeup:0 in f16, hasty"] < times["madeup:0"]


@pytest.mark.parametrize(("noise", "outcome"), [(0, "won"), (8e-6, "too close"), (1e-3, "rejected")])
def test_faster_settings_must_keep_a_margin_and_cost_the_device_nothing(made_up, noise, outcome):
    gpu = made_up(precisions=("f32", "f16"))
    gpu.variants = lambda device, model: [Settings("f16", options=(("hasty", "on"),))]
    gpu.seconds = lambda operation, precision: 2e-3 if precision == "f32" else 5e-4
    gpu.noise = {"v1_op": noise}
    graph = trivium.compile(CHAIN, devices=["madeup"], samples=[INPUTS])
    assert outcomes(graph)["madeup:0, hasty"].startswith(outcome)
    assert graph.devices == ["gpu"]
    assert_right(graph, CHAIN, INPUTS, 5e-5)


@pytest.mark.parametrize("noise", [8e-6, 2e-5])
def test_a_cpu_engine_whose_early_rounding_is_amplified_keeps_the_rest(made_up, noise):
    made_up("exact").seconds = lambda operation, precision: 2e-3
    rounding = made_up("rounding", "cpu")
    rounding.seconds = lambda operation, precision: 1e-3
    rounding.exact_at, rounding.noise = (), {"v1_op": noise}
    graph = trivium.compile(CHAIN, devices=["exact", "rounding"], samples=[INPUTS])
    assert any("regions" in label for label in outcomes(graph))
    assert graph.plan.placement["v16_op"].provider == "rounding"
    # With the lesser noise, the whole model on that engine is within the tolerance, and may win.
    assert noise < 1e-5 or graph.plan.placement["v1_op"].provider == "exact"
    assert len(graph.plan.subgraphs) == 1 or "accuracy: if rounding:0 starts a region" in graph.explain()
    assert_right(graph, CHAIN, INPUTS)


def test_a_lost_device_is_not_tried_again_with_other_settings(made_up):
    made_up("slow").seconds = lambda operation, precision: 2e-4
    gpu = made_up()
    gpu.seconds, compile = (lambda operation, precision: 1.7e-4), gpu.compile
    gpu.variants = lambda device, model: [Settings(options=((name, "on"),)) for name in ("fatal", "next")]

    def fragile(device, model, settings, effort):
        if ("fatal", "on") in settings.options:
            raise trivium.DeviceError("made-up device loss")
        return compile(device, model, settings, effort)

    gpu.compile = fragile
    graph = trivium.compile(CHAIN, devices=["madeup", "slow"], samples=[INPUTS])
    assert outcomes(graph)["madeup:0, next"] == "not run: madeup:0 has failed"
    assert {device.provider for device in graph.plan.placement.values()} == {"slow"}


def test_a_shortcut_that_runs_out_of_memory_costs_its_engine_nothing(cache_dir, monkeypatch):
    def apply(model, names):
        if names:
            raise MemoryError
        return model, ()

    monkeypatch.setattr(shortcutting, "applicable", lambda model, names: (("winograd", "on"),))
    monkeypatch.setattr(shortcutting.shortcuts, "apply", apply)
    graph = trivium.compile(perceptron(), devices=["onnxruntime"], threads=1)
    assert "ran out of memory" in outcomes(graph)["onnxruntime:cpu, winograd"]
    assert outcomes(graph)["onnxruntime:cpu"] == "won"


def test_once_the_budget_is_spent_no_shortcut_is_looked_for(cache_dir, monkeypatch):
    monkeypatch.setattr(shortcutting, "applicable", lambda model, names: pytest.fail("it looked"))
    graph = trivium.compile(perceptron(), devices=["cpu"], budget=1e-9)
    labels = [entry.label for entry in explanation(graph).race]
    assert labels == ["onnxruntime:cpu", "openvino:cpu", "onnxruntime:cpu, other settings"]


@pytest.mark.parametrize("seed", range(30))
def test_best_runs_is_optimal(seed):
    draw, count = random.Random(seed), 7
    gains = {index: draw.uniform(-1, 2) for index in range(count) if draw.random() < 0.8}
    penalty = draw.uniform(0, 1.5)

    def worth(chosen):
        moved = [index in chosen for index in range(count)]
        return sum(gains[index] for index in chosen) - penalty * sum(a != b for a, b in pairwise(moved))

    subsets = (
        [at for at, on in zip(gains, bits, strict=True) if on] for bits in product((0, 1), repeat=len(gains))
    )
    assert worth(best_runs(gains, count, penalty)) == pytest.approx(max(map(worth, subsets)))
