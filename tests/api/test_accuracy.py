"""Tuning to an accuracy goal, on the real engines, and on a made-up one that int8 makes faster."""

import json
import warnings

import numpy as np
import onnx
import pytest

import trivium
from tests.graphs import expected, normal, parse
from tests.inspecting import settle
from trivium.cli import main
from trivium.tuner.goal import AccuracyGoal
from trivium.tuner.search import Search

COSINE = {"cosine": 0.999}
WIDTH = 256


def network(rows=64, outlier=1.0):
    """Four layers. With an `outlier`, a few values before the third are so large that rounding ruins it."""
    weights = {f"w{at}": normal(WIDTH, WIDTH, seed=at, scale=(2 / WIDTH) ** 0.5) for at in range(4)}
    return parse(
        f"""g (float[{rows}, {WIDTH}] x) => (float[{rows}, {WIDTH}] y) {{
            a = MatMul(x, w0)  a1 = Add(a, bias)  a2 = Relu(a1)  b = MatMul(a2, w1)  b1 = Mul(b, rows)
            c = MatMul(b1, w2)  c1 = Div(c, rows)  c2 = Relu(c1)  y = MatMul(c2, w3) }}""",
        bias=normal(WIDTH, seed=9),
        rows=np.where(np.arange(64)[:, None] == 0, outlier, 1).astype(np.float32),
        **weights,
    )


CONVOLUTIONS = parse(
    """g (float[1, 3, 32, 32] x) => (float[1, 10] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w0, bias)  b = Relu(a)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
        d = Conv <pads = [1, 1, 1, 1]> (c, w1)  e = Add(d, c)  f = Relu(e)
        g = GlobalAveragePool(f)  h = Flatten(g)
        y = Gemm <transB = 1> (h, w2, last) }""",
    w0=normal(64, 3, 3, 3, scale=0.3),
    bias=normal(64),
    w1=normal(64, 64, 3, 3, scale=0.05),
    w2=normal(10, 64, scale=0.2),
    last=normal(10),
)
ATTENTION = parse(
    """g (float[64, 256] x) => (float[4, 64, 64] y) {
        q = MatMul(x, wq)  q1 = Reshape(q, heads)  q2 = Transpose <perm = [1, 0, 2]> (q1)  q3 = Mul(q2, scale)
        k = MatMul(x, wk)  k1 = Reshape(k, heads)  k2 = Transpose <perm = [1, 2, 0]> (k1)
        v = MatMul(x, wv)  b = Add(v, bias)  v1 = Reshape(b, heads)  v2 = Transpose <perm = [1, 0, 2]> (v1)
        s = MatMul(q3, k2)  s1 = Add(s, mask)  p = Softmax(s1)  y = MatMul(p, v2) }""",
    bias=normal(WIDTH),
    heads=np.array([64, 4, 64]),
    scale=np.float32(1 / 8),
    mask=np.triu(np.full((64, 64), -1e4, np.float32), 1),
    **{f"w{name}": normal(WIDTH, WIDTH, seed=at, scale=1 / 16) for at, name in enumerate("qkv")},
)


def inputs(count, shape=(64, WIDTH), first=0):
    return [{"x": normal(*shape, seed=100 + first + seed)} for seed in range(count)]


def cosine(graph, model, feeds):
    pairs = [(graph.run(feed)["y"], expected(model, feed)["y"]) for feed in feeds]
    return np.mean(
        [(a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1) for a, b in pairs]
    )


def quantised_layers(graph):
    recipes = (each.settings.quantisation for each in graph.plan.subgraphs)
    return [layer.operation for recipe in recipes if recipe for layer in recipe.layers]


@pytest.fixture
def integer_device(made_up, request):
    """A product or a convolution takes some milliseconds, and each rounded value saves 2.5 of them."""
    provider = made_up(**getattr(request, "param", {}))
    costs = {"MatMul": 3e-3, "Conv": 6e-3, "Gemm": 3e-3, "QuantizeLinear": -2.5e-3}
    provider.seconds = lambda operation, precision: (
        costs.get(operation.op_type, 0.0) + 2e-4 * (operation.op_type == "Relu")
    )
    return {"devices": ["madeup"], "budget": 30}


def test_int8_wins_where_it_meets_the_goal_and_the_goal_holds_on_fresh_inputs(integer_device):
    model = network()
    graph = trivium.compile(model, samples=inputs(16), accuracy=COSINE, **integer_device)
    assert quantised_layers(graph) == ["a_op", "b_op", "c_op", "y_op"]
    assert 0.999 <= cosine(graph, model, inputs(8, first=50)) < 1 - 1e-6
    text = " ".join(graph.explain().split())
    assert "accuracy cosine of 'y' 0.999" in text and "on 8 samples that did not calibrate it" in text
    assert "Speed against accuracy" in text and "chosen madeup:0 in int8 for 4 layers" in text


@pytest.mark.parametrize(
    ("model", "shape", "rounded"),
    [(CONVOLUTIONS, (1, 3, 32, 32), {"x", "b", "c", "d"}), (ATTENTION, (64, WIDTH), {"q", "k"})],
    ids=["residual", "attention"],
)
def test_values_that_meet_are_rounded_too_where_that_is_faster(integer_device, model, shape, rounded):
    graph = trivium.compile(model, samples=inputs(8, shape), accuracy={"cosine": 0.99}, **integer_device)
    assert {each.value for each in graph.plan.subgraphs[0].settings.quantisation.values} == rounded
    assert cosine(graph, model, inputs(4, shape, first=50)) >= 0.99


def test_a_sensitive_layer_stays_wide(integer_device):
    model = network(outlier=3000)
    graph = trivium.compile(model, samples=inputs(16), accuracy=COSINE, **integer_device)
    assert quantised_layers(graph) == ["a_op", "b_op", "y_op"]
    assert cosine(graph, model, inputs(8, first=50)) >= 0.999


@pytest.mark.parametrize("goal", [{"cosine": 1}, {"y": {"snr": 120}}, lambda ours, theirs: False])
def test_an_impossible_goal_gives_the_exact_plan_and_says_so(integer_device, goal):
    model, feed = network(), inputs(1, first=50)[0]
    graph = trivium.compile(model, samples=inputs(8), accuracy=goal, **integer_device)
    np.testing.assert_allclose(graph.run(feed)["y"], expected(model, feed)["y"], atol=1e-4)
    assert "exact plan, because no plan with fewer bits meets the accuracy goal" in graph.explain()


def test_a_function_can_be_the_goal(integer_device):
    def is_near(ours, theirs):
        return np.abs(ours["y"] - theirs["y"]).mean() < 0.1

    assert quantised_layers(trivium.compile(network(), samples=inputs(8), accuracy=is_near, **integer_device))


@pytest.mark.parametrize("rows", [64, "n"])
def test_a_second_process_and_a_saved_plan_need_no_samples(integer_device, tmp_path, rows):
    model, feed = network(rows), inputs(1, first=50)[0]
    first = trivium.compile(model, samples=inputs(8), accuracy=COSINE, **integer_device)
    first.save_plan(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["accuracy"] == {"": COSINE}
    for options in ({"accuracy": COSINE, **integer_device}, {"plan": tmp_path / "plan.json"}):
        graph = trivium.compile(model, **options)
        np.testing.assert_array_equal(graph.run(feed)["y"], first.run(feed)["y"])
        assert len(quantised_layers(graph)) == 4


@pytest.fixture
def int8_plan(integer_device, tmp_path):
    """Makes a plan in int8, and moves it to another device as a user would."""

    def moved(model, samples, device):
        path = tmp_path / "plan.json"
        trivium.compile(model, samples=samples, accuracy={"cosine": 0.99}, **integer_device).save_plan(path)
        plan = json.loads(path.read_text()) | {"devices": []}
        plan["subgraphs"][0]["device"] = device
        path.write_text(json.dumps(plan))
        return path

    return moved


@pytest.mark.parametrize("device", ["onnxruntime:cpu", "openvino:cpu", "wgpu:0", "onnxruntime:qnn"])
@pytest.mark.parametrize(
    ("model", "shape"),
    [(ATTENTION, (64, WIDTH)), (CONVOLUTIONS, (1, 3, 32, 32))],
    ids=["attention", "conv"],
)
def test_an_int8_plan_runs_within_its_goal_on_each_engine(request, int8_plan, gpu, device, model, shape):
    if device.endswith("qnn"):
        request.getfixturevalue("qnn")
    plan = int8_plan(model, inputs(8, shape), device)
    graph = trivium.compile(
        model, plan=plan, emulate=True, devices=[device], samples=inputs(8, shape, first=20)
    )
    assert quantised_layers(graph) and [each.device.id for each in graph.plan.subgraphs] == [device]
    assert 0.99 <= cosine(graph, model, inputs(4, shape, first=50)) < 1 - 1e-7


def test_an_int8_plan_multiplies_packed_bytes_in_every_layer_on_a_gpu(int8_plan, gpu, tmp_path, monkeypatch):
    shape = (1, 3, 32, 32)
    path = int8_plan(CONVOLUTIONS, inputs(8, shape), "wgpu:0")
    plan = json.loads(path.read_text())
    plan["subgraphs"][0]["settings"]["options"] = {"family": "hardware"}
    path.write_text(json.dumps(plan))
    monkeypatch.setenv("TRIVIUM_DUMP", str(tmp_path / "dump"))
    graph = trivium.compile(CONVOLUTIONS, plan=path, emulate=True, devices=["wgpu:0"])
    assert cosine(graph, CONVOLUTIONS, inputs(2, shape, first=50)) >= 0.99
    shaders = [each.read_text() for each in tmp_path.glob("dump/**/*.wgsl")]
    packed = {text.split("'")[1] for text in shaders if "dot4I8Packed" in text}
    assert packed == set(quantised_layers(graph)) and len(packed) == 3


def test_inputs_beyond_the_calibration_are_answered_exactly(int8_plan):
    model = network()
    graph = trivium.compile(model, plan=int8_plan(model, inputs(8), "openvino:cpu"))
    assert cosine(graph, model, inputs(2, first=50)) < 1 - 1e-6
    with pytest.warns(RuntimeWarning, match="far from the goal"):
        assert cosine(graph, model, [{"x": 1000 * inputs(1)[0]["x"]}]) > 1 - 1e-6
    settle()


@pytest.mark.parametrize("field", ["centre", "spread"])
def test_a_damaged_calibration_is_named(int8_plan, field):
    path = int8_plan(network(), inputs(8), "onnxruntime:cpu")
    plan = json.loads(path.read_text())
    plan["subgraphs"][0]["settings"]["quantisation"]["layers"][1][field] = "not base64!"
    path.write_text(json.dumps(plan))
    with pytest.raises(trivium.UnsupportedError, match="'b_op' cannot be quantised as the plan says"):
        trivium.compile(network(), plan=path)


def test_weights_alone_are_tried_where_a_product_has_few_rows():
    model = parse(
        "g (float[1, 1000] x) => (float[1, 2048] y) { y = MatMul(x, w) }", w=normal(1000, 2048, scale=0.03)
    )
    graph = trivium.compile(
        model, samples=inputs(8, (1, 1000)), accuracy={"snr": 15}, devices=["onnxruntime"], budget=20
    )
    lines = [
        line
        for line in graph.explain().splitlines()
        if "-bit weights for 1 layer " in line and " dB (" in line
    ]
    decibels = {line.split("-bit")[0][-1]: float(line.split(" dB (")[0].split()[-1]) for line in lines}
    assert 18 < decibels["4"] < 24 and 38 < decibels["8"] < 46


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accuracy": COSINE}, "at least 8 real samples.*no different ones"),
        ({"accuracy": COSINE, "samples": inputs(1) * 20}, "1 different one was given"),
        ({"accuracy": COSINE, "tolerance": 0.1}, "takes the place of tolerance"),
        ({"accuracy": 0.99}, "expected {'cosine'"),
        ({"accuracy": {"cos": 0.99}}, "'cos', which is no metric"),
        ({"accuracy": {"top1": 99}}, "at most 1"),
        ({"accuracy": {"z": {"snr": 30}}}, "names 'z'"),
    ],
)
def test_a_goal_that_cannot_be_used_is_refused(options, message, cache_dir):
    with pytest.raises(trivium.DataError, match=message):
        trivium.compile(network(), **options)


@pytest.mark.parametrize("form", ["stacked", "folder"])
def test_the_command_line_profiles_and_deploys_to_a_goal(integer_device, tmp_path, monkeypatch, capsys, form):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    if form == "folder":
        (tmp_path / "samples").mkdir()
        for at, feed in enumerate(inputs(8)):
            np.save(f"samples/{at}.npy", feed["x"])
    else:
        with open("samples", "wb") as file:
            np.savez(file, x=np.stack([each["x"] for each in inputs(8)]))
    goal = "model.onnx --devices madeup --accuracy cosine=0.999"

    def run(line):
        with warnings.catch_warnings(action="ignore"):
            assert not main(line.split())
        return capsys.readouterr().out

    assert "chosen  madeup:0 in int8" in run(f"tune {goal} --samples samples -o here.json")
    run(f"profile {goal} --samples samples -o profile.json")
    run(f"tune {goal} --profile profile.json -o there.json")
    run("tune model.onnx --profile profile.json -o exact.json")
    here, there, exact = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("here", "there", "exact")
    )
    assert there["subgraphs"][0]["settings"] == here["subgraphs"][0]["settings"] != {}
    assert exact["subgraphs"][0]["settings"] == {}


@pytest.mark.parametrize("integer_device", [{"shapes": "open"}], indirect=True)
def test_a_profile_on_samples_of_many_lengths_deploys_int8_for_any_length(
    integer_device, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model = parse(
        """g (float[n, 256] x) => (float[n, 256] y) {
            a = MatMul(x, w0)  b = Relu(a)  c = MatMul(b, w1)  shape = Shape(x)  y = Reshape(c, shape) }""",
        **{f"w{at}": normal(WIDTH, WIDTH, seed=at, scale=0.1) for at in range(2)},
    )
    onnx.save(model, "model.onnx")
    (tmp_path / "samples").mkdir()
    for at in range(8):
        np.save(f"samples/{at}.npy", normal(64 + at, WIDTH, seed=at))
    goal = "model.onnx --devices madeup --accuracy cosine=0.999"
    assert not main(f"profile {goal} --samples samples -o profile.json".split())
    assert not main(f"tune {goal} --profile profile.json -o plan.json".split())
    assert not main(f"tune {goal} --profile profile.json --samples samples -o sized.json".split())
    for options in ({"plan": "plan.json"}, {"plan": "sized.json"}, {"profile": "profile.json"}):
        graph = trivium.compile(model, accuracy=COSINE, devices=["madeup"], **options)
        assert cosine(graph, model, inputs(2, (100, WIDTH), first=50)) >= 0.999
        assert quantised_layers(graph) == ["a_op", "c_op"]


def test_tuning_to_a_goal_holds_one_plan_beside_the_one_that_it_tries(cache_dir, monkeypatch):
    held, compile = [], Search.compile

    def counting(search, candidate):
        others = [each for each in search.candidates if each.program and each is not candidate]
        held.append((len(search.finalists), len(others)))
        return compile(search, candidate)

    monkeypatch.setattr(Search, "compile", counting)
    monkeypatch.setattr("trivium.tuner.policy.IN_REACH", 1000)
    graph = trivium.compile(network(), samples=inputs(16), accuracy=COSINE, devices=["cpu"], budget=30)
    assert max(held) == (2, 1)
    assert cosine(graph, network(), inputs(4, first=50)) >= 0.999


def test_a_runner_up_in_int8_takes_over_when_the_best_plans_device_is_lost(made_up, monkeypatch):
    for name, scale in (("fast", 1.0), ("slower", 1.2)):
        costs = {"MatMul": 3e-3 * scale, "QuantizeLinear": -2e-3 * scale}
        made_up(name).seconds = lambda operation, _, costs=costs: costs.get(operation.op_type, 0.0)
    final, lost = Search._final, []

    def after_a_loss(search):
        if not lost:
            search._free()
            lost.extend(device.id for device in search.best.devices)
            search._lose(lost, "it was unplugged")
        return final(search)

    monkeypatch.setattr(Search, "_final", after_a_loss)
    monkeypatch.setattr("trivium.tuner.policy.IN_REACH", 1000)
    monkeypatch.setattr("trivium.tuner.policy.FAR_BEHIND", 1)  # Or else the exact plan is the runner-up.
    graph = trivium.compile(network(), samples=inputs(16), accuracy=COSINE, devices=["fast", "slower"])
    assert quantised_layers(graph) and lost and lost[0] not in {x.device.id for x in graph.plan.subgraphs}
    assert cosine(graph, network(), inputs(4, first=50)) >= 0.999


def test_a_request_that_refuted_a_plan_refutes_every_later_one(integer_device):
    model, outlier = network(), {"x": 1000 * inputs(1)[0]["x"]}
    graph = trivium.compile(model, samples=inputs(16), accuracy=COSINE, **integer_device)
    with pytest.warns(RuntimeWarning, match="far from the goal"):
        graph.run(outlier)
    graph.tune()
    assert cosine(graph, model, [outlier]) >= 0.999


def test_a_process_without_samples_starts_after_a_plan_was_refuted_and_spoils_no_later_search(integer_device):
    model, options = network(), {"accuracy": COSINE, **integer_device}
    with pytest.warns(RuntimeWarning, match="far from the goal"):
        trivium.compile(model, samples=inputs(8), **options).run({"x": 1000 * inputs(1)[0]["x"]})
    assert cosine(trivium.compile(model, **options), model, inputs(2, first=50)) >= 0.999
    assert quantised_layers(trivium.compile(model, samples=inputs(8), **options))


def test_a_longer_budget_without_samples_keeps_the_calibrated_plan(integer_device):
    trivium.compile(network(), samples=inputs(8), accuracy=COSINE, **integer_device)
    assert quantised_layers(trivium.compile(network(), accuracy=COSINE, **integer_device | {"budget": 60}))


def test_a_plan_for_a_looser_goal_needs_samples(int8_plan):
    plan = int8_plan(network(), inputs(8), "onnxruntime:cpu")
    assert quantised_layers(trivium.compile(network(), plan=plan, accuracy={"y": {"cosine": 0.9}}))
    for goal in ({"cosine": 0.999}, {"snr": 10}):
        with pytest.raises(trivium.DataError, match="not tuned to this accuracy goal"):
            trivium.compile(network(), plan=plan, accuracy=goal)


def test_a_model_of_an_old_opset_is_calibrated(integer_device):
    model = network()
    model.opset_import[0].version = 9
    graph = trivium.compile(model, samples=inputs(8), accuracy=COSINE, **integer_device)
    assert quantised_layers(graph) and cosine(graph, model, inputs(2, first=50)) >= 0.999


def test_labels_for_inputs_beyond_the_calibration_are_exact(integer_device, tmp_path):
    text = "g (float[64, 256] x) => (y) { a = MatMul(x, w)  y = ArgMax <axis = 1, keepdims = 0> (a) }"
    model, feed = parse(text, w=normal(WIDTH, WIDTH)), {"x": np.exp(8 * inputs(1)[0]["x"])}
    plan = tmp_path / "plan.json"
    trivium.compile(model, samples=inputs(64), accuracy={"top1": 0.8}, **integer_device).save_plan(plan)
    graph = trivium.compile(model, plan=plan)
    assert quantised_layers(graph)
    for _ in range(2):
        np.testing.assert_array_equal(graph.run(feed)["y"], expected(model, feed)["y"])


def test_live_requests_refute_any_metric_of_a_goal():
    goal, wanted = AccuracyGoal.parse({"top1": 0.99, "cosine": 0.99}), np.float32([[10, 0]])
    seen = [goal.observe({"y": np.float32([[10, 3]])}, {"y": wanted})] * 8
    assert "cosine of 'y' 0.95" in goal.refutation(seen)
