"""The tuner picks what is fastest among what is right, and does as the caller's options say."""

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, perceptron
from tests.inspecting import outcomes

MODEL, INPUTS = perceptron(), {"x": normal(128, 256, seed=9)}


def on(graph, provider):
    return {name for name, device in graph.plan.placement.items() if device.provider == provider}


def costs(seconds):
    """Makes each operation take the time given for its type, or else for `"*"`."""
    return lambda operation, precision: seconds.get(operation.op_type, seconds.get("*", 0))


def test_with_no_accelerator_both_cpu_engines_race_and_the_graph_reports_cpu(cache_dir):
    graph = trivium.compile(MODEL, devices=["cpu"], budget=20)
    assert graph.devices == ["cpu"]
    assert {"onnxruntime:cpu", "openvino:cpu"} <= outcomes(graph).keys()
    assert list(outcomes(graph).values()).count("won") == 1
    assert_right(graph, MODEL, INPUTS)


def test_stand_ins_are_off_unless_asked_for(gpu, monkeypatch):
    assert not any(device.emulated for device in trivium.devices())
    monkeypatch.setenv("TRIVIUM_EMULATE", "1")
    assert {device.kind for device in trivium.devices()} == {"cpu", "gpu", "npu"}
    assert trivium.create_context().accelerated
    assert not trivium.create_context(accelerated=False).accelerated


def test_the_faster_device_wins_whatever_its_priority(made_up):
    made_up("slow").seconds = costs({"*": 0.01})
    made_up("fast", "npu")
    assert trivium.compile(MODEL, devices=["slow", "fast"]).devices == ["npu"]


def test_a_slow_accelerator_is_not_used(made_up):
    made_up().seconds = costs({"*": 0.02})
    assert trivium.compile(MODEL, devices=["madeup", "onnxruntime:cpu"]).devices == ["cpu"]


def test_a_split_wins_where_each_device_is_better_at_something(made_up):
    made_up("left").seconds = costs({"MatMul": 0.04})
    made_up("right").seconds = costs({"Softmax": 0.04})
    model = parse(
        "g (float[512, 256] x) => (float[512, 256] y) { a = MatMul(x, w)  y = Softmax(a) }",
        w=normal(256, 256),
    )
    graph = trivium.compile(model, devices=["left", "right"])
    assert (on(graph, "right"), on(graph, "left")) == ({"a_op"}, {"y_op"})


@pytest.mark.parametrize("fault", ["wrong", "uncompilable"])
@pytest.mark.parametrize("faulty", [{"tanh1_op"}, {"matmul0_op", "matmul3_op"}])
def test_a_faulty_device_loses_only_the_operations_at_fault(made_up, fault, faulty):
    setattr(made_up(), fault, faulty)
    graph = trivium.compile(MODEL, prefer="madeup", budget=0)
    assert graph.plan.placement.keys() - on(graph, "madeup") == faulty
    assert ("failed verification" if fault == "wrong" else "made-up compiler error") in graph.explain()
    assert_right(graph, MODEL, INPUTS)


def test_a_fast_but_wrong_device_never_ships_its_fault(made_up):
    made_up("sound").seconds = costs({"*": 0.01})
    made_up("hasty").wrong = {"y_op"}
    graph = trivium.compile(MODEL, devices=["sound", "hasty"])
    assert on(graph, "sound") == {"y_op"}
    assert_right(graph, MODEL, INPUTS)


@pytest.mark.parametrize("options", [{"devices": ["madeup"]}, {"pin": {"Tanh": "madeup"}}])
@pytest.mark.parametrize("fault", ["wrong", "refused", "uncompilable"])
def test_insisting_on_a_device_that_cannot_names_the_operation(made_up, fault, options):
    setattr(made_up(), fault, {"tanh2_op"})
    with pytest.raises(
        trivium.UnsupportedError, match=r"tanh2_op \(Tanh.*madeup:0: .*(made-up|verification)"
    ):
        trivium.compile(MODEL, budget=0, **options)


def test_a_device_lost_while_tuning_is_left_out_and_not_held_against_it(made_up):
    gpu = made_up()
    gpu.lost = True
    assert trivium.compile(MODEL, prefer="madeup", budget=0).devices == ["cpu"]
    with pytest.raises(trivium.DeviceError, match="made-up device loss"):
        trivium.compile(MODEL, devices=["madeup"], budget=0)
    gpu.lost = False
    assert trivium.compile(MODEL, prefer="madeup", budget=0).devices == ["gpu"]


def test_a_model_too_large_for_the_preferred_device_keeps_a_part_there(made_up):
    made_up(memory=900_000)
    graph = trivium.compile(MODEL, prefer="madeup", budget=0)
    assert graph.devices == ["cpu", "gpu"]
    assert len([name for name in on(graph, "madeup") if name.startswith("matmul")]) == 2
    assert_right(graph, MODEL, INPUTS)


def test_an_equivalent_form_avoids_a_cut(made_up):
    made_up().refused = {"Pad"}
    model = parse(
        """g (float[4, 8] x) => (float[4, 12] y) {
            a = Relu(x)  b = Pad<mode = "reflect">(a, pads)  y = Tanh(b) }""",
        pads=np.array([0, 2, 0, 2]),
    )
    graph = trivium.compile(model, prefer="madeup")
    assert len(graph.plan.subgraphs) == 1
    assert graph.device_for_operations == {"a_op": "gpu", "b_op": "gpu", "y_op": "gpu"}
    assert_right(graph, model, {"x": normal(4, 8)})


def test_low_power_takes_the_npu_then_an_integrated_gpu_then_the_cpu(made_up):
    made_up("discrete")
    made_up("integrated", integrated=True).refused = {"Neg"}
    made_up("neural", "npu").refused = {"Neg", "Tanh"}
    graph = trivium.compile(perceptron(1), power_preference="low-power", budget=0)
    providers = [each.device.provider for each in graph.plan.subgraphs]
    assert providers[:2] == ["neural", "integrated"] and graph.device_for_operations["y_op"] == "cpu"


def test_the_most_specific_pin_wins_in_any_order(made_up):
    made_up("left"), made_up("right")
    pin = {"tanh0_op": "numpy", "*1_op": "right", "Tanh": "left", "*": "onnxruntime:cpu"}
    for each in (pin, dict(reversed(pin.items()))):
        graph = trivium.compile(perceptron(3, 4, 4), pin=each)
        assert [on(graph, name) for name in ("numpy", "right", "left")] == [
            {"tanh0_op"},
            {"matmul1_op", "tanh1_op"},
            {"tanh2_op"},
        ]


def test_random_operators_stay_random_and_the_rest_is_still_verified(made_up):
    gpu = made_up()
    gpu.refused, gpu.wrong = {"RandomNormalLike"}, {"Tanh"}
    model = parse("g (float[64] x) => (float[64] y) { n = RandomNormalLike(x)  a = Add(x, n)  y = Tanh(a) }")
    graph = trivium.compile(model, prefer="madeup")
    assert on(graph, "madeup") == {"a_op"}
    assert not np.array_equal(graph.run({"x": normal(64)})["y"], graph.run({"x": normal(64)})["y"])


def test_made_up_inputs_that_the_model_rejects_defer_tuning_to_the_first_call():
    model = parse("g (float[1] x, int64[1] i) => (float[1] y) { j = Add(i, i)  y = GatherElements(x, j) }")
    graph = trivium.compile(model, devices=["openvino", "numpy"])
    assert_right(graph, model, {"x": normal(1), "i": np.array([0])})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devices": ["cuda"]}, trivium.DataError, "'cuda', which is not a kind"),
        ({"devices": []}, trivium.DataError, "devices is"),
        ({"devices": ["wgpu:99"]}, trivium.DeviceError, "matches no device.*trivium devices"),
        ({"prefer": ["gpu"]}, trivium.DataError, "prefer is"),
        ({"power_preference": "eco"}, trivium.DataError, "'low-power'"),
        ({"pin": {"Matmul": "cpu"}}, trivium.DataError, "Did you mean 'MatMul'"),
        ({"pin": {"MatMul": "wgpu:99"}}, trivium.DeviceError, "matches no device"),
        ({"pin": {"MatMul": "numpy"}, "devices": ["onnxruntime"]}, trivium.DeviceError, "devices= rules out"),
        ({"tolerance": float("nan")}, trivium.DataError, "tolerance is"),
        ({"budget": -1}, trivium.DataError, "budget is"),
        ({"threads": 0}, trivium.DataError, "threads is"),
        ({"samples": [{"z": 1}]}, trivium.DataError, "'x' is missing"),
    ],
)
def test_a_mistaken_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        trivium.compile(MODEL, **options)


def test_a_large_model_is_verified_against_the_reference_in_pieces(made_up, monkeypatch):
    monkeypatch.setattr("trivium.tuner.verify.reference._PIECE_BYTES", 300_000)
    made_up().wrong = {"tanh2_op"}
    graph = trivium.compile(MODEL, prefer="madeup", budget=0)
    assert graph.plan.placement.keys() - on(graph, "madeup") == {"tanh2_op"}


def test_rounding_that_later_operations_amplify_costs_a_device_only_the_beginning(made_up):
    made_up(precisions=("f16",)).noise = {"v3_op": 2e-5}
    body = " ".join(f"v{i + 1} = {'Pow(v40, ten)' if i == 40 else f'Abs(v{i})'}" for i in range(70))
    model = parse(f"g (float[8] v0) => (float[8] v70) {{ {body} }}", ten=np.float32(10))
    graph = trivium.compile(model, prefer="madeup", tolerance=1e-4, budget=0)
    assert "v3_op" not in on(graph, "madeup") and len(on(graph, "madeup")) > 60
    assert_right(graph, model, {"v0": normal(8)})
