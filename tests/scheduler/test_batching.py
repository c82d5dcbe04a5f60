"""Merging requests never changes an answer and never spreads an error, and its size follows measurement."""

import asyncio
import math

import numpy as np
import pytest

import trivium
from tests.graph.open_models import layered, random_layers, request
from tests.graphs import expected, normal, parse
from trivium.graph.onnx.export import to_proto
from trivium.graph.padding import Padding
from trivium.scheduler.batch_costs import BatchCosts
from trivium.scheduler.traffic import TRAFFIC
from trivium.tuner.verify.accuracy import error

LOOKUP = parse("g (int64[B, L] ids) => (float[B, L, 4] y) { y = Gather(table, ids) }", table=normal(10, 4))
QUICK = {"budget": 0, "devices": ["onnxruntime", "numpy"]}


@pytest.fixture
def eager(monkeypatch):
    """Every batch is as large as it may be, whatever the clock says."""
    monkeypatch.setattr(BatchCosts, "choose", lambda self, batches, most_seconds: len(batches) - 1)


def at_once(graph, requests):
    """The answers or errors, with all requests in line before the first one runs."""
    with TRAFFIC.held():
        futures = [graph.submit(each) for each in requests]
    return [future.exception() or future.result() for future in futures]


def answered(model, requests, max_batch=8):
    with trivium.compile(model, max_batch=max_batch, samples=requests[0], **QUICK) as graph:
        at_once(graph, requests[:1] * 12)
        return at_once(graph, requests), graph.statistics().batches, graph.explain()


def assert_each_as_alone(model, requests, answers):
    for feed, outputs in zip(requests, answers, strict=True):
        assert all(error(outputs[name], value) <= 1e-4 for name, value in expected(model, feed).items())


@pytest.mark.parametrize("seed", range(3))
def test_mixed_lengths_and_row_counts_are_merged_up_to_the_limit(eager, seed):
    sizes = np.random.default_rng(seed).integers((1, 1), (4, 20), (60, 2))
    model, requests = to_proto(layered("dense", "attend_masked")), [request(*each) for each in sizes]
    answers, batches, _ = answered(model, requests)
    assert_each_as_alone(model, requests, answers)
    assert 2 < max(batches) <= 8
    assert sum(size * batch.runs for size, batch in batches.items()) == 12 + len(requests)


@pytest.mark.parametrize("seed", range(19))
def test_no_request_changes_the_answer_of_another(eager, seed):
    model, random = to_proto(layered(*random_layers(seed), seed=seed)), np.random.default_rng(seed)
    requests = [request(*random.integers((1, 3), (3, 6)), seed=each) for each in range(16)]
    answers, _, _ = answered(model, requests)
    with trivium.compile(model, **QUICK) as alone:
        assert all(
            error(a["y"], alone.run(feed)["y"]) <= 1e-4 for a, feed in zip(answers, requests, strict=True)
        )


def test_lengths_that_cannot_be_padded_are_still_grouped(eager):
    model = to_proto(layered("centre"))
    requests = [request(1, 3 + seed % 2, seed) for seed in range(32)]
    answers, batches, _ = answered(model, requests)
    assert_each_as_alone(model, requests, answers)
    assert 8 in batches


def test_dynamic_quantisation_is_never_merged_however_alike_the_traffic_has_been(eager):
    model, requests = to_proto(layered("quantise")), [request(1, 4) for _ in range(64)]
    requests[50]["x"] *= 255
    answers, batches, report = answered(model, requests)
    assert_each_as_alone(model, requests, answers)
    assert list(batches) == [1] and "Each request runs alone, because" in report


def test_a_proof_that_the_engine_contradicts_is_not_trusted(eager, monkeypatch):
    monkeypatch.setattr(Padding, "verify", lambda *arguments: False)
    _, batches, report = answered(LOOKUP, [{"ids": np.array([[n % 10]])} for n in range(200)])
    assert list(batches) == [1] and "did not pass" in " ".join(report.split())


def test_a_bad_request_fails_alone(eager):
    requests = [{"ids": np.array([[n % 10, 1]])} for n in range(60)]
    requests[45] = {"ids": np.array([[99, 1]])}
    answers, batches, _ = answered(LOOKUP, requests)
    del requests[45]
    assert isinstance(answers.pop(45), trivium.DataError) and 8 in batches
    assert_each_as_alone(LOOKUP, requests, answers)


def test_every_request_gets_its_answer_when_merging_itself_fails(eager, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(Padding, "split", fail)
    requests = [{"ids": np.array([[n]])} for n in range(10)]
    assert_each_as_alone(LOOKUP, requests, answered(LOOKUP, requests)[0])


def test_a_cancelled_request_joins_no_batch(eager):
    with trivium.compile(LOOKUP, max_batch=8, samples={"ids": [[1]]}, **QUICK) as graph:
        at_once(graph, [{"ids": [[1]]}] * 12)
        with TRAFFIC.held():
            futures = [graph.submit({"ids": [[n]]}) for n in range(10)]
            cancelled = [future.cancel() for future in futures[4:]]
        assert all(cancelled) and [future.result()["y"].shape for future in futures[:4]] == [(1, 1, 4)] * 4
        assert asyncio.run(graph.run_async({"ids": [[1]]}))
        assert sum(size * batch.runs for size, batch in graph.statistics().batches.items()) == 17


def test_map_merges_and_keeps_its_order(eager):
    model = parse(
        "g (float[B, 1024] x) => (float[B, 1024] y) { a = MatMul(x, w) y = MatMul(a, w) }",
        w=normal(1024, 1024),
    )
    requests = [{"x": normal(2, 1024, seed=seed)} for seed in range(100)]
    with trivium.compile(model, max_batch=8, **QUICK) as graph:
        answers = list(graph.map(requests))
        assert max(graph.statistics().batches) == 4
        assert all(
            error(a["y"], graph.run(feed)["y"]) <= 1e-4 for a, feed in zip(answers, requests, strict=True)
        )


def usual_size(seconds, most_seconds=math.inf, runs=300):
    """The batch size that is chosen most often on hardware that takes `seconds(size)`, give or take 1%."""
    costs, random, sizes = BatchCosts(), np.random.default_rng(0), []
    for _ in range(runs):
        sizes.append(1 + costs.choose([(size, size) for size in range(1, 33)], most_seconds))
        costs.observe(sizes[-1], seconds(sizes[-1]) * random.uniform(0.99, 1.01))
    return int(np.median(sizes)), max(sizes)


def test_the_batch_size_follows_what_the_hardware_gains():
    assert usual_size(lambda size: 10 + 0.1 * size)[0] == 32
    assert usual_size(lambda size: size)[0] == 1
    assert 4 <= usual_size(lambda size: 4 + size * (1 if size < 8 else 3))[0] < 8


def test_a_latency_target_bounds_the_batch_even_while_sizes_are_tried():
    usual, largest = usual_size(lambda size: 10 + size, most_seconds=20)
    assert 8 <= usual <= largest <= 11


def test_padding_is_accepted_only_as_far_as_it_saves_time():
    costs = BatchCosts()
    for work in [2**power for power in range(3, 10)] * 3:
        costs.observe(work, 15 + work)
    assert costs.choose([(16, 16), (33, 34), (51, 54), (115, 256)]) == 2


@pytest.mark.parametrize("options", [{"max_batch": 0}, {"max_batch": 1.5}, {"latency_target": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(trivium.DataError, match=f"{next(iter(options))} is"):
        trivium.compile(LOOKUP, **options)
