"""What needs no cluster: options, cutting, the choice of a GPU, and the predictor's batches."""

import random
import sys

import numpy as np
import pytest

import trivium
from tests.graphs import expected, normal, parse, perceptron, random_graph
from trivium.cli import main
from trivium.cluster import Predictor, deployment
from trivium.cluster.allotment import Allotment
from trivium.cluster.cutting import COPIES, Survey, cut
from trivium.cluster.goals import first_goals
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.load import load
from trivium.graph.passes.extract import extract
from trivium.graph.passes.fold import fold
from trivium.partitioner.problem import Link
from trivium.profiles.estimate import default_profile
from trivium.providers.interface import Device
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner.goal import AccuracyGoal
from trivium.tuner.verify.accuracy import error

CPU = Device("onnxruntime:cpu", "cpu", "onnxruntime", role="reference")
FAST_LINK = Link(1e-6, 1e12)


@pytest.fixture(autouse=True)
def no_ray_starts(monkeypatch):
    monkeypatch.setattr(
        "trivium.cluster.distributed.connect", lambda: pytest.fail("it would have started Ray")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give replicas=N"),
        ({"replicas": 2, "stages": 2}, "not both"),
        ({"replicas": 0}, "replicas is 0"),
        ({"stages": 1.5}, "stages is 1.5"),
        ({"replicas": 1, "cpus": -1}, "cpus is -1"),
        ({"replicas": 1, "gpus": 1.5}, "only whole numbers"),
        ({"replicas": 1, "resources": {"GPU": 1}}, "its own option: gpus="),
        ({"replicas": 1, "timeout": "long"}, "timeout is 'long'"),
        ({"replicas": 1, "gpu_device": object()}, "cannot go to a worker"),
        ({"replicas": 1, "prefer": "tpu"}, "prefer names 'tpu'"),
        ({"replicas": 1, "budget": -1}, "budget is -1"),
        ({"stages": 2, "pin": {"Conv": "cpu"}}, "matches no operation"),
        ({"stages": 2, "samples": [{"z": 1}]}, "input 'x' is missing"),
        (
            {"stages": 2, "accuracy": {"snr": 30}, "samples": [{"x": normal(2, 2)}] * 9},
            "at least 8.*it has 1",
        ),
        ({"stages": 2, "accuracy": {"z": {"snr": 30}}}, "names 'z'"),
    ],
)
def test_a_mistake_is_reported_before_ray_starts(options, message):
    with pytest.raises(trivium.DataError, match=message):
        trivium.distribute(perceptron(1, 2, 2), **options)


def test_without_the_extra_the_message_names_it(monkeypatch, capsys):
    for package in ("ray", "uvicorn"):
        monkeypatch.setitem(sys.modules, package, None)
    for attempt in (lambda: trivium.distribute("m.onnx", replicas=1), lambda: deployment("m.onnx")):
        with pytest.raises(trivium.UnsupportedError, match=r"pip install 'trivium\[ray\]'"):
            attempt()
    assert main(["serve", "m.onnx"]) == 1
    assert "pip install 'trivium[serve]'" in capsys.readouterr().err


def pieces(model, threads=(1, 1), link=FAST_LINK, memory=1e12):
    source = load(model)
    surveys = [Survey([default_profile(CPU, count)], link, link, memory) for count in threads]
    return cut(SpecialisedModel(source, fold(source), {}), surveys)


def test_a_faster_node_gets_more_of_the_model():
    slow, fast = sorted(pieces(perceptron(12), threads=(1, 2)), key=lambda piece: piece.worker)
    assert fast.model.weight_bytes > slow.model.weight_bytes > 0


def test_a_slow_link_moves_the_cut_to_a_narrow_place():
    model = parse(
        """g (float[256, 8] x) => (float[256, 8] y) {
            a = MatMul(x, up) b = MatMul(a, w1) narrow = MatMul(b, down)
            c = MatMul(narrow, up) d = MatMul(c, w2) e = MatMul(d, w3) f = MatMul(e, w3) y = MatMul(f, down)
        }""",
        up=normal(8, 512),
        w1=normal(512, 512),
        w2=normal(512, 512, seed=1),
        w3=normal(512, 512, seed=2),
        down=normal(512, 8),
    )
    assert pieces(model)[1].model.inputs != ("narrow",)
    assert pieces(model, link=Link(1e-3, 1e6))[1].model.inputs == ("narrow",)


def test_the_weights_are_spread_even_where_that_is_slower():
    model = perceptron(4)
    spread = pieces(model, threads=(1, 64), link=Link(1e-2, 1e6))
    assert min(piece.model.weight_bytes for piece in spread) > 0
    assert len(pieces(perceptron(1))) == 2


def test_stages_share_a_goal_and_what_it_does_not_cover_stays_exact():
    text = "g (float[4, 8] x) => (y, b) { a = Relu(x) b = Tanh(a) c = Exp(b) y = Neg(c) }"
    model = fold(load(parse(text)))
    stages = [extract(model, [operation]) for operation in model.operations]
    known = [dict.fromkeys("xabc", normal(4, 8, seed=seed)) for seed in range(8)]

    def specs(goal):
        return [each and each.spec for each in first_goals(AccuracyGoal.parse(goal), model, stages, known)]

    noise, cosine = {"snr": pytest.approx(23.01, abs=0.01)}, {"cosine": pytest.approx(0.9975)}
    assert specs({"cosine": 0.99}) == [{"a": noise}, {"b": cosine}, {"c": noise}, {"y": cosine}]
    assert specs({"y": {"cosine": 0.99}}) == [None, None, {"c": noise}, {"y": cosine}]


def test_stages_fit_their_memory_or_say_why_not():
    model, layer = perceptron(4, rows=1), 256 * 256 * 4
    fitted = pieces(model, threads=(1, 8), memory=COPIES * 2.5 * layer)
    assert [piece.model.weight_bytes for piece in fitted] == [2 * layer] * 2
    with pytest.raises(trivium.UnsupportedError, match=r"1\.05 MB of weights, cannot be cut into 2 stages"):
        pieces(model, memory=COPIES * 1.5 * layer)
    with pytest.raises(trivium.UnsupportedError, match="too few for 4 stages"):
        pieces(perceptron(1), threads=[1] * 4)


@pytest.mark.parametrize("seed", range(8))
def test_the_wiring_of_random_graphs_gives_the_whole_models_answers(seed):
    model, feed = random_graph(random.Random(seed), 12), {"x": normal(4, 4), "z": normal(4, 4, seed=1)}
    sent, results = [], {}
    for position, piece in enumerate(pieces(model, threads=[1] * (2 + seed % 3))):
        inputs = {name: feed[name] for name in piece.inputs}
        for source in piece.sources:
            inputs |= sent[source][position]
        outputs = expected(to_proto(piece.model), inputs)
        sent.append(
            {later: {name: outputs[name] for name in names} for later, names in piece.forwards.items()}
        )
        results |= {name: outputs[name] for name in piece.results}
    constants = fold(load(model)).constants
    assert all(
        error({**constants, **results}[n], value) <= 1e-5 for n, value in expected(model, feed).items()
    )


def test_a_worker_keeps_one_discrete_gpu():
    cards = [Device(f"wgpu:{index}", "gpu", "wgpu") for index in range(2)]
    integrated = Device("wgpu:2", "gpu", "wgpu", integrated=True)
    devices = [CPU, *cards, integrated]
    assert Allotment(1, ("1",), managed=True).choose(devices, 0) == [CPU, cards[1], integrated]
    assert Allotment(1, managed=True).choose(devices, 0) == [CPU, integrated]
    assert [Allotment(1).choose(cards, turn) for turn in range(3)] == [cards[:1], cards[1:], cards[:1]]
    with pytest.raises(trivium.DeviceError, match="gpus=1"):
        Allotment(1, managed=True).choose(cards, 0)


@pytest.mark.parametrize("batch", ["B", "1", "4"])
@pytest.mark.parametrize("rows", [0, 1, 6])
def test_the_predictor_takes_any_number_of_rows(batch, rows):
    predictor = Predictor(parse(f"g (float[{batch}, 3] x) => (float[{batch}, 3] y) {{ y = Neg(x) }}"))
    x = normal(rows, 3)
    result = predictor({"id": np.arange(rows), "x": x})
    assert list(result) == ["id", "y"]
    assert result["id"].tolist() == list(range(rows)) and result["y"].tolist() == (-x).tolist()


def test_the_predictor_takes_mixed_lengths_and_whole_requests():
    predictor = Predictor(parse("g (float[B, L] x) => (float[B, L] y) { y = Neg(x) }"))
    ragged = np.array([normal(length, seed=seed) for seed, length in enumerate((2, 5, 2, 3))], object)
    assert all(map(np.array_equal, predictor({"x": ragged})["y"], -ragged))
    assert np.array_equal(predictor({"x": normal(3, 2, 5)})["y"], -normal(3, 2, 5))
    with pytest.raises(trivium.DataError, match="no column 'x'"):
        predictor({"image": normal(3, 5)})


def test_the_predictor_refuses_an_output_that_is_not_by_row():
    predictor = Predictor(parse("g (float[B, 3] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"))
    assert predictor({"x": np.ones((1, 3), np.float32)})["y"].tolist() == [3]
    with pytest.raises(trivium.DataError, match="not one value a row"):
        predictor({"x": normal(2, 3)})
