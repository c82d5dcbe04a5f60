"""Streams give the answers of a loop that feeds the state back, and leave that state on its device."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import trivium
from tests.decoders import HEAD, HEADS, KINDS, assert_follows, decoder, looped, steps
from tests.graphs import expected, normal, parse
from tests.inspecting import settle
from tests.speeds import profile_file
from trivium.providers.refusal import RefusedValuesError
from trivium.providers.wgpu.memory import WgpuMemory
from trivium.tuner import policy
from trivium.tuner.verify.accuracy import error

RECURRENT = parse(
    """g (float[b, 4] x, float[b, 4] state) => (float[b, 4] y, float[b, 4] stateN) {
        a = MatMul(state, w)  s = Add(a, x)  stateN = Tanh(s)  y = Neg(stateN) }""",
    w=normal(4, 4),
)
PLACES = {
    "onnxruntime": {},
    "openvino": {"prefer": "openvino:cpu"},
    "wgpu": {"devices": ["wgpu"], "emulate": True},
    "split": {"pin": {"layer0/*": "wgpu", "*": "onnxruntime"}, "emulate": True},
}


@pytest.fixture(autouse=True)
def _in_process(monkeypatch, gpu):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_gives_the_answers_of_a_loop(kind, place):
    """The cache outgrows its room on the way, and a second prompt follows the tokens."""
    model = decoder(kind)
    with trivium.compile(model, **PLACES[place]) as graph, graph.stream() as stream:
        assert_follows(stream, model, list(steps(model, [254, 1, 1, 1, 1, 70, 1])))
        stream.reset()
        assert stream.state() == {}
        assert_follows(stream, model, list(steps(model, [1, 1, 1], batch=2, seed=1)))
        assert graph.statistics().requests == 10
        assert graph.devices == {"wgpu": ["gpu"], "split": ["cpu", "gpu"]}.get(place, ["cpu"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_bytes_copied_for_a_token_do_not_grow_with_the_cache(kind, monkeypatch):
    """Only the mask, which the caller gives whole, is left out of the count. So are checks and tuning."""
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation,checks")
    model, copied = decoder(kind), []
    upload, download_all = WgpuMemory.upload, WgpuMemory.download_all

    def counted_upload(self, array, buffer):
        copied.append(array.nbytes if array is not feed.get("attention_mask") else 0)
        upload(self, array, buffer)

    def counted_download(self, buffers):
        arrays = download_all(self, buffers)
        copied.extend(array.nbytes for array in arrays)
        return arrays

    monkeypatch.setattr(WgpuMemory, "upload", counted_upload)
    monkeypatch.setattr(WgpuMemory, "download_all", counted_download)
    graph, counts = trivium.compile(model, emulate=True, prefer="wgpu", budget=0), []
    with graph.stream() as stream:
        for feed in steps(model, [4, 1, 1, 1, 600, 1, 1]):
            copied.clear()
            stream.run(feed)
            counts.append(sum(copied))
        assert counts[2] == counts[3] and counts[5] == counts[6] <= counts[3] + 16 < 300
        assert "4 of the stream's carried tensors stay in the memory of wgpu:0, and are appended" in " ".join(
            graph.explain().split()
        )


@pytest.mark.parametrize("place", ["onnxruntime", "wgpu"])
def test_many_streams_share_a_graph_from_many_threads(place):
    model = decoder("group_query")
    graph = trivium.compile(model, **PLACES[place])

    def talk(seed):
        assert_follows(graph.stream(), model, list(steps(model, [3 + seed, *[1] * 12], seed=seed)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(talk, range(4)))


@pytest.mark.parametrize("place", ["onnxruntime", "wgpu"])
def test_a_saved_state_resumes_in_another_stream_and_is_never_changed(place):
    model = decoder("group_query")
    graph, feeds = trivium.compile(model, **PLACES[place]), list(steps(model, [5, 1, 1, 1]))
    first, second = graph.stream(), graph.stream()
    first.run(feeds[0]), first.run(feeds[1])
    saved = first.state()
    kept = {name: array.copy() for name, array in saved.items()}
    wanted = looped(model, feeds)[0]
    assert error(second.run(feeds[2] | saved)["logits"], wanted[2]) <= 1e-4
    assert all(np.array_equal(saved[name], kept[name]) for name in kept)
    for array in saved.values():
        array[...] = 0
    assert error(second.run(feeds[3])["logits"], wanted[3]) <= 1e-4
    assert error(first.run(feeds[2])["logits"], wanted[2]) <= 1e-4


@pytest.mark.parametrize("place", ["onnxruntime", "wgpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_that_fails_leaves_the_state_as_it_was(kind, place):
    model = decoder(kind)
    feeds, stream = list(steps(model, [3, 1, 1])), trivium.compile(model, **PLACES[place]).stream()
    stream.run(feeds[0]), stream.run(feeds[1])
    with pytest.raises(trivium.DataError):
        stream.run(feeds[2] | {"input_ids": np.array([[1000]])})
    assert error(stream.run(feeds[2])["logits"], looped(model, feeds)[0][2]) <= 1e-4


@pytest.mark.parametrize("place", ["onnxruntime", "wgpu"])
def test_an_encoders_cache_is_given_once(place):
    model, name = decoder("concat", heard=True), "past_key_values.0.encoder.key"
    feeds, stream = list(steps(model, [2, 1, 1])), trivium.compile(model, **PLACES[place]).stream()
    with pytest.raises(trivium.DataError, match="No output feeds it, so give it once"):
        stream.run(feeds[0])
    assert_follows(stream, model, [feeds[0] | {name: normal(1, HEADS, 6, HEAD)}, *feeds[1:]])


@pytest.mark.parametrize("place", ["onnxruntime", "openvino", "wgpu"])
@pytest.mark.parametrize("carry", [None, {"stateN": "state"}])
def test_recurrent_state_starts_as_zeros(place, carry):
    stream, state = trivium.compile(RECURRENT, **PLACES[place]).stream(carry), np.zeros((3, 4), np.float32)
    for seed in range(4):
        wanted = expected(RECURRENT, {"x": normal(3, 4, seed=seed), "state": state})
        assert error(stream.run({"x": normal(3, 4, seed=seed)})["y"], wanted["y"]) <= 1e-4
        state = wanted["stateN"]


@pytest.mark.parametrize("place", ["onnxruntime", "wgpu"])
def test_the_last_position_alone_reaches_the_head(place):
    model = decoder("attention")
    feeds, graph = list(steps(model, [7, 1])), trivium.compile(model, **PLACES[place])
    stream = graph.stream(last_position=True)
    for feed, logits in zip(feeds, looped(model, feeds)[0], strict=True):
        assert error(stream.run(feed)["logits"], logits[:, -1:]) <= 1e-4
        assert graph.plan.subgraphs[-1].operations[-1] == "head"


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"state": "stateN"}, "Swap the two"),
        ({"y": "state", "stateN": "state"}, "from 2 outputs"),
        (["stateN"], "expected a mapping"),
    ],
)
def test_a_wrong_carry_is_named(carry, message):
    with pytest.raises(trivium.DataError, match=message):
        trivium.compile(RECURRENT).stream(carry)


def test_a_closed_stream_or_graph_says_so():
    graph, feed = trivium.compile(RECURRENT), {"x": normal(1, 4)}
    first, second = graph.stream(), graph.stream()
    first.close()
    with pytest.raises(trivium.DataError, match="stream is closed"):
        first.run(feed)
    graph.close()
    with pytest.raises(trivium.DataError, match="graph is closed"):
        second.run(feed)


def test_after_a_lost_device_a_stream_raises_until_it_is_reset(made_up):
    provider, model = made_up(shapes="open"), decoder("concat")
    graph, feeds = trivium.compile(model, prefer="madeup"), list(steps(model, [3, 1, 1]))
    stream = graph.stream()
    stream.run(feeds[0]), stream.run(feeds[1])
    assert graph.devices == ["gpu"]
    provider.lost = True
    for _ in range(2):
        with pytest.raises(trivium.DeviceError, match=r"reset\(\)"):
            stream.run(feeds[2])
    stream.reset()
    with pytest.warns(RuntimeWarning, match="left madeup:0"):
        assert_follows(stream, model, feeds)
    assert graph.devices == ["cpu"]


def test_an_isolated_gpu_keeps_the_cache_too(monkeypatch):
    model = decoder("group_query")
    with trivium.compile(model, emulate=True, devices=["wgpu"], isolate=True) as graph:
        assert_follows(graph.stream(), model, list(steps(model, [3, 1, 1])))
        assert "appended to in place" in " ".join(graph.explain().split())


def test_tuning_gives_prompts_and_tokens_their_own_plans(made_up):
    provider, model = made_up(shapes="open"), decoder("concat", head=128)
    # This is longer than a token takes on a slow CPU, and shorter than the prompt takes on a fast one.
    provider.launch_seconds = 6e-3
    graph, feeds = trivium.compile(model, devices=["onnxruntime", "madeup"]), list(steps(model, [1500, 1, 1]))
    stream = graph.stream()
    stream.run(feeds[0]), stream.run(feeds[1])
    graph.tune()
    stream.reset()
    places = [stream.run(feed) and graph.devices for feed in feeds]
    assert "gpu" in places[0] and places[1:] == [["cpu"], ["cpu"]]
    stream.reset()
    assert_follows(stream, model, feeds)


def test_a_profile_can_send_prompts_to_the_npu_and_tokens_to_the_gpu(tmp_path):
    """The made-up NPU computes fastest and launches slowest, and the made-up CPU is slow at everything."""
    ids, model = ["onnxruntime:cpu", "wgpu:0", "openvino:npu"], decoder("concat", head=64)
    profile = profile_file(tmp_path, ids, {"cpu": (1e7, 1e-6), "gpu": (1e9, 1e-5), "npu": (1e13, 0.01)})
    graph = trivium.compile(model, emulate=True, devices=ids, profile=profile, tolerance=1e-2)
    feeds, stream = list(steps(model, [128, 1, 1, 1])), graph.stream()
    places = [stream.run(feed) and graph.devices for feed in feeds]
    assert "npu" in places[0] and places[1:] == [["gpu"]] * 3
    stream.reset()
    assert_follows(stream, model, feeds, 1e-2)


@pytest.mark.parametrize("chosen_by", ["prefer", "profile"])
def test_a_gpu_with_room_for_half_of_the_layers_keeps_their_caches(tmp_path, chosen_by):
    """Each layer has 1 MiB of weights, and half as much room for its caches.

    In the profile a launch costs about a layer on the CPU, so cutting each layer does not pay.
    """
    ids, model = ["onnxruntime:cpu", "wgpu:0"], decoder("group_query", layers=4, head=128)
    ways = {
        "prefer": "wgpu",
        "profile": profile_file(tmp_path, ids, {"cpu": (1e7, 1e-6), "gpu": (1e11, 0.1)}),
    }
    graph = trivium.compile(
        model, emulate=True, devices=ids, memory_limit=3_200_000, **{chosen_by: ways[chosen_by]}
    )
    assert_follows(graph.stream(), model, list(steps(model, [5, 1, 1])))
    on_gpu = [name for name, kind in graph.device_for_operations.items() if kind == "gpu"]
    attentions = sum("mixed" in name for name in on_gpu)
    assert 0 < attentions < 4
    assert f"{2 * attentions} of the stream's carried tensors stay in the memory of wgpu" in graph.explain()


def test_a_binding_with_one_buffer_for_past_and_present_is_written_in_place(monkeypatch):
    model = decoder("group_query")
    feeds, session = list(steps(model, [5, 1, 1])), trivium.InferenceSession(model)
    wanted, state = looped(model, feeds)
    binding, rooms = (
        session.io_binding(),
        {name: np.zeros((1, HEADS, 32, HEAD), np.float32) for name in state},
    )
    for name, room in rooms.items():
        value = onnxruntime.OrtValue.ortvalue_from_numpy(room)
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
        room[:, :, 20:] = 7  # A copy of the cache would end in zeros.
    binding.bind_output("logits")
    for feed, logits in zip(feeds, wanted, strict=True):
        list(itertools.starmap(binding.bind_cpu_input, feed.items()))
        session.run_with_iobinding(binding)
        assert error(binding.get_outputs()[-1].numpy(), logits) <= 1e-4
    for name, room in rooms.items():
        assert error(room[:, :, :7].copy(), state[name]) <= 1e-4 and (room[:, :, 20:] == 7).all()


def test_later_steps_leave_earlier_outputs_alone():
    model = decoder("group_query")
    feeds, stream = list(steps(model, [3, *[1] * 6])), trivium.compile(model).stream()
    outputs = [stream.run(feed)["logits"] for feed in feeds]
    assert max(map(error, outputs, looped(model, feeds)[0])) <= 1e-4


@pytest.mark.parametrize("place", ["onnxruntime", "wgpu"])
def test_a_rejected_mask_leaves_the_cache_as_it_was(place):
    model = decoder("group_query")
    feeds, stream = list(steps(model, [3, 1, 1])), trivium.compile(model, **PLACES[place]).stream()
    stream.run(feeds[0]), stream.run(feeds[1])
    with pytest.raises(trivium.DataError):
        stream.run(feeds[2] | {"attention_mask": 0 * feeds[2]["attention_mask"]})
    assert error(stream.run(feeds[2])["logits"], looped(model, feeds)[0][2]) <= 1e-4


@pytest.mark.parametrize("place", ["onnxruntime", "wgpu"])
def test_live_checks_ignore_what_lies_past_a_shorter_sequences_end(place, monkeypatch):
    monkeypatch.setattr(policy, "CHECKING_SHARE", 1e6)
    monkeypatch.setattr(policy, "LOOKING_SHARE", 1e6)
    model = decoder("group_query")
    feeds, graph = list(steps(model, [6, 1, 1, 1], batch=2)), trivium.compile(model, **PLACES[place])
    stream = graph.stream()
    for feed in feeds:
        feed["attention_mask"][1, -4:] = 0
    for feed, logits in zip(feeds, looped(model, feeds)[0], strict=True):
        assert error(stream.run(feed)["logits"][:, :2], logits[:, :2]) <= 1e-4
        settle()
    assert graph.statistics().checks > 1 and graph.statistics().failed_checks == 0


def test_a_cache_that_the_gpu_will_not_hold_goes_on_elsewhere(monkeypatch):
    model, upload = decoder("concat"), WgpuMemory.upload
    feeds, graph = list(steps(model, [3, 1, 1])), trivium.compile(model, emulate=True, prefer="wgpu")
    wanted, first = looped(model, feeds)[0], graph.stream()
    first.run(feeds[0]), first.run(feeds[1])

    def refusing(self, array, buffer):
        if array.ndim == 4:
            raise RefusedValuesError("it is larger than a binding")
        upload(self, array, buffer)

    monkeypatch.setattr(WgpuMemory, "upload", refusing)
    assert error(graph.stream().run(feeds[2] | first.state())["logits"], wanted[2]) <= 1e-4
    assert "onnxruntime:cpu" in graph.statistics().devices
