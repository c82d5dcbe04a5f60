"""Merging requests never changes an answer, and never spreads an error."""

import asyncio
import threading

import numpy as np
import pytest

import trivium
from tests.graphs import expected, normal, parse
from trivium.serving.batching import Batcher
from trivium.tuner.verify.accuracy import error

LOOKUP = parse("g (int64[B, L] ids) => (float[B, L, 4] y) { y = Gather(table, ids) }", table=normal(10, 4))


class Watched:
    """A graph that notes the shapes that it runs."""

    def __init__(self, model):
        self._graph, self.shapes = trivium.compile(model, budget=0), []
        self.inputs = self._graph.inputs

    def run(self, inputs):
        self.shapes.append(next(iter(inputs.values())).shape)
        return self._graph.run(inputs)


def answer(model, requests, max_rows=8):
    graph = Watched(model)
    batcher = Batcher(graph, max_rows, 1e-4)

    async def at_once():
        return await asyncio.gather(*map(batcher.run, requests), return_exceptions=True)

    return asyncio.run(at_once()), graph.shapes, str(batcher)


def assert_each_as_alone(model, requests, answers):
    for request, outputs in zip(requests, answers, strict=True):
        assert all(error(outputs[name], value) <= 1e-4 for name, value in expected(model, request).items())


@pytest.mark.parametrize("seed", range(3))
def test_mixed_lengths_and_row_counts_are_merged_up_to_the_limit(seed):
    random = np.random.default_rng(seed)
    requests = [{"ids": random.integers(10, size=random.integers((0, 3), (4, 6)))} for _ in range(80)]
    answers, shapes, _ = answer(LOOKUP, requests)
    assert_each_as_alone(LOOKUP, requests, answers)
    assert len(shapes) < 0.75 * len(requests)
    assert max(rows for rows, _ in shapes) == 8


def test_a_bad_request_fails_alone():
    requests = [{"ids": np.array([[n % 10, 1]])} for n in range(60)]
    requests[45], requests[50] = {"ids": np.array([[99, 1]])}, {"other": 1}
    answers, _, _ = answer(LOOKUP, requests)
    for position in (50, 45):
        del requests[position]
        assert isinstance(answers.pop(position), trivium.DataError)
    assert_each_as_alone(LOOKUP, requests, answers)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }", "has no open first axis"),
        ("g (float[B, 3] x) => (float[B, 3] y) { y = Softmax<axis=0>(x) }", "depends on the others"),
        ("g (float[B, 3] x) => (float[3, B] y) { y = Transpose(x) }", "does not have a row for each row"),
    ],
)
def test_a_model_whose_rows_are_not_independent_runs_requests_alone(text, reason):
    requests = [{"x": normal(2, 3, seed=seed)} for seed in range(30)]
    answers, _, report = answer(parse(text), requests)
    assert_each_as_alone(parse(text), requests, answers)
    assert reason in report


def test_identical_requests_do_not_vouch_for_merging():
    model = parse("g (float[B, 3] x) => (float[B, 3] y) { m = ReduceMax(x) y = Sub(x, m) }")
    requests = [{"x": normal(1, 3)}] * 41 + [{"x": normal(1, 3, seed=seed)} for seed in range(20)]
    assert_each_as_alone(model, requests, answer(model, requests)[0])


@pytest.mark.parametrize(("place", "spared"), [("np.concatenate", True), ("accuracy.error", False)])
def test_every_request_gets_an_answer_when_merging_itself_fails(monkeypatch, place, spared):
    def fail(*arguments):
        raise MemoryError

    batcher = Batcher(Watched(LOOKUP), 8, 1e-4)

    async def at_once():
        await batcher.run({"ids": [[1]]})
        monkeypatch.setattr(f"trivium.serving.batching.{place}", fail)
        calls = (batcher.run({"ids": [[n]]}) for n in range(4))
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)

    assert [type(each) for each in asyncio.run(at_once())] == [dict, *[dict if spared else MemoryError] * 3]


def test_as_many_runs_are_under_way_as_a_large_cluster_can_take():
    graph, meeting = Watched(LOOKUP), threading.Barrier(40, timeout=30)
    graph.run = lambda inputs: meeting.wait()
    batcher = Batcher(graph, 1, 1e-4, parallel=40)

    async def at_once():
        return await asyncio.gather(*(batcher.run({"ids": [[1]]}) for _ in range(40)))

    assert sorted(asyncio.run(at_once())) == list(range(40))


def test_a_cancelled_request_is_not_run():
    graph = Watched(LOOKUP)

    async def cancel_the_second():
        batcher = Batcher(graph, 1, 1e-4)
        tasks = [asyncio.create_task(batcher.run({"ids": [[1] * size]})) for size in (1, 2, 3)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)

    asyncio.run(cancel_the_second())
    assert graph.shapes == [(1, 1), (1, 3)]
