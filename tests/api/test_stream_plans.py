"""Where a stream's steps go: an NPU's chunks, the cost of moving the cache, and the memory that it takes."""

import numpy as np
import pytest

import trivium
from tests.decoders import assert_follows, decoder, looped, steps
from tests.inspecting import settle
from tests.speeds import profile_file
from trivium.tuner import policy
from trivium.tuner.verify.accuracy import error

CHUNK = policy.PROMPT_CHUNK


@pytest.fixture(autouse=True)
def _in_process(monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation,checks")


@pytest.mark.parametrize("last_position", [False, True])
def test_an_npu_reads_prompts_of_any_length_with_a_few_plans(made_up, last_position):
    npu, model = made_up("npu", "npu"), decoder("group_query")
    graph = trivium.compile(model, devices=["npu:0"], budget=0)

    def converse(lengths):
        feeds = list(steps(model, lengths, seed=lengths[0]))
        (wanted, state), stream = looped(model, feeds), graph.stream(last_position=last_position)
        for feed, logits in zip(feeds, wanted, strict=True):
            assert error(stream.run(feed)["logits"], logits[:, -1:] if last_position else logits) <= 1e-4
        assert max(error(array, state[name]) for name, array in stream.state().items()) <= 1e-4

    converse([5, 1, 2 * CHUNK + 3, 1])
    compiles = npu.compiles
    for lengths in ([2, 1, 1], [CHUNK, 1], [CHUNK + 1, 7, 1], [2 * CHUNK, CHUNK - 1, 1, 1], [300, 1]):
        converse(lengths)
    assert npu.compiles == compiles


def test_openvinos_npu_reads_chunks():
    model = decoder("group_query", layers=1)
    graph = trivium.compile(
        model,
        emulate=True,
        devices=["openvino:npu", "onnxruntime:cpu"],
        prefer="npu",
        tolerance=1e-2,
        budget=0,
    )
    assert_follows(graph.stream(), model, list(steps(model, [CHUNK + 9, 1, 1])), 1e-2)
    plans = graph.statistics().plans
    assert [(each.shapes["input_ids"], each.requests) for each in plans if each.requests] == [
        ((1, CHUNK), 2),
        ((1, 1), 2),
    ]
    assert graph.statistics().devices["openvino:npu"].share > 0.9


def test_live_checks_pass_on_chunks(made_up, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    monkeypatch.setattr(policy, "CHECKING_SHARE", 1e6)
    monkeypatch.setattr(policy, "LOOKING_SHARE", 1e6)
    _, model = made_up("npu", "npu"), decoder("group_query")
    graph, feeds = trivium.compile(model, devices=["npu:0"]), list(steps(model, [5, 1, 1, 9, 1, 1]))
    stream = graph.stream()
    for feed, logits in zip(feeds, looped(model, feeds)[0], strict=True):
        assert error(stream.run(feed)["logits"], logits) <= 1e-4
        settle()
    assert graph.statistics().checks > 1 and graph.statistics().failed_checks == 0


def test_a_chunk_that_fails_leaves_the_state_as_it_was(made_up):
    _, model = made_up("npu", "npu"), decoder("group_query")
    feeds = list(steps(model, [3, 1, CHUNK + 5]))
    stream = trivium.compile(model, devices=["npu:0"], budget=0).stream()
    stream.run(feeds[0]), stream.run(feeds[1])
    wrong = np.where(np.arange(CHUNK + 5) > CHUNK, 1000, feeds[2]["input_ids"] // 2)
    with pytest.raises(trivium.DataError):
        stream.run(feeds[2] | {"input_ids": wrong})
    assert error(stream.run(feeds[2])["logits"], looped(model, feeds)[0][2]) <= 1e-4


def test_a_profile_gives_long_prompts_to_the_npu_in_chunks_and_the_rest_to_the_gpu(made_up, tmp_path):
    made_up("npu", "npu"), made_up("card", shapes="open")
    ids, model = ["onnxruntime:cpu", "card:0", "npu:0"], decoder("group_query", head=64)
    profile = profile_file(tmp_path, ids, {"cpu": (1e7, 1e-6), "gpu": (1e9, 1e-5), "npu": (1e13, 0.01)})
    graph = trivium.compile(model, devices=ids, profile=profile)
    feeds, stream, places = list(steps(model, [CHUNK + 50, 1, 1, 3, 1])), graph.stream(), []
    for feed, logits in zip(feeds, looped(model, feeds)[0], strict=True):
        assert error(stream.run(feed)["logits"], logits) <= 1e-4
        places.append(graph.devices)
    assert "npu" in places[0] and places[1:] == [["gpu"]] * 4
    assert graph.statistics().requests == len(feeds) + 1


@pytest.mark.parametrize(("bandwidth", "attentions"), [(1e12, 2), (2e6, 0)])
def test_a_profiles_prompts_pay_for_moving_the_cache_to_the_tokens(made_up, tmp_path, bandwidth, attentions):
    """The slow link is quick enough for the logits, and too slow for the cache.

    The second prompt has the plan for open shapes, which is made before any token comes.
    """
    made_up("card", shapes="open")
    ids, model = ["onnxruntime:cpu", "card:0"], decoder("group_query", head=128)
    profile = profile_file(tmp_path, ids, {"cpu": (1e9, 1e-6), "gpu": (1e13, 0.05)}, bandwidth)
    graph = trivium.compile(model, devices=ids, profile=profile)
    feeds, stream = list(steps(model, [200, 190, 1])), graph.stream()
    places = [stream.run(feed) and attentions_on_gpu(graph) for feed in feeds]
    assert places[1:] == [attentions, 0]


def attentions_on_gpu(graph):
    return sum("mixed" in name for name, kind in graph.device_for_operations.items() if kind == "gpu")


def test_layers_leave_a_gpu_as_their_caches_grow(gpu):
    """The weights take 1.1 MB, and the caches 1 MB for each 256 positions."""
    model, ids = decoder("group_query", layers=4, head=64, shared=True), ["wgpu", "onnxruntime:cpu"]
    graph = trivium.compile(model, emulate=True, devices=ids, prefer="wgpu", memory_limit=2_700_000, budget=0)
    feeds, stream, counts = list(steps(model, [255, 1, 1, 1])), graph.stream(), []
    for feed, logits in zip(feeds, looped(model, feeds)[0], strict=True):
        assert error(stream.run(feed)["logits"], logits) <= 1e-4
        counts.append(attentions_on_gpu(graph))
    assert counts[1] == 4 and 0 < counts[-1] < 4
    assert f"{2 * counts[-1]} of the stream's carried tensors stay in the memory of wgpu" in graph.explain()


def test_a_decoder_that_does_not_fit_is_divided_between_its_layers(made_up):
    made_up("card", shapes="open")
    model, ids = decoder("group_query", layers=12, head=64, shared=True), ["card:0", "onnxruntime:cpu"]
    graph = trivium.compile(model, devices=ids, prefer="gpu", memory_limit=3_300_000, budget=0)
    assert_follows(graph.stream(), model, list(steps(model, [5, 1])))
    assert 4 <= attentions_on_gpu(graph) <= 6 and len(graph.plan.subgraphs) <= 5


def test_the_caches_of_all_streams_count_together(made_up):
    made_up("card", shapes="open")
    model = decoder("group_query", layers=4, head=64)
    graph = trivium.compile(
        model, devices=["card:0", "onnxruntime:cpu"], prefer="card:0", memory_limit=3_000_000, budget=0
    )
    streams, counts = [graph.stream() for _ in range(3)], []
    for stream in streams:
        assert_follows(stream, model, list(steps(model, [1, 1])))
        counts.append(attentions_on_gpu(graph))
    assert counts[0] == 4 and counts[-1] < 4


def test_a_step_that_no_memory_can_hold_is_refused_and_the_stream_goes_on(made_up):
    made_up("card", shapes="open")
    model = decoder("group_query", layers=4, head=64)
    stream = trivium.compile(model, devices=["card:0"], memory_limit=3_000_000, budget=0).stream()
    feeds, (*_, long) = list(steps(model, [3, 1, 1, 2])), steps(model, [3, 1, 600])
    stream.run(feeds[0]), stream.run(feeds[1])
    with pytest.raises(trivium.UnsupportedError, match="no memory"):
        stream.run(long)
    for feed, logits in zip(feeds[2:], looped(model, feeds)[0][2:], strict=True):
        assert error(stream.run(feed)["logits"], logits) <= 1e-4


@pytest.mark.parametrize("kind", ["concat", "attention"])
def test_a_stream_with_no_room_for_its_caches_is_right_and_says_why_it_is_slow(made_up, kind):
    made_up("card", shapes="open")
    model = decoder(kind, layers=4, head=64)
    stream = trivium.compile(model, devices=["card:0"], memory_limit=2_000_000, budget=0).stream()
    with pytest.warns(RuntimeWarning, match="each step needs a compile.*no memory") as warned:
        assert_follows(stream, model, list(steps(model, [3, 1, 1])))
    assert len(warned) == 1


def test_a_memory_limit_with_no_accelerator_leaves_the_plan_fit_to_save(tmp_path):
    model = decoder("group_query", shared=True)
    feeds, options = list(steps(model, [3, 1])), {"devices": ["onnxruntime:cpu"], "memory_limit": 1.0}
    graph = trivium.compile(model, budget=0, **options)
    assert_follows(graph.stream(), model, feeds)
    graph.save_plan(tmp_path / "plan.json")
    assert_follows(trivium.compile(model, plan=tmp_path / "plan.json", **options).stream(), model, feeds)
