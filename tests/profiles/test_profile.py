"""The profile file: its fixtures, its mistakes, and random damage to it."""

import dataclasses
import json
import random
from pathlib import Path

import pytest

from trivium.graph.errors import DataError
from trivium.profiles.estimate import estimate
from trivium.profiles.machine import staleness
from trivium.profiles.microbenchmarks import MICROBENCHMARKS
from trivium.profiles.profile import CopyCost, Profile, RegionTiming
from trivium.profiles.records import DeviceRecord, SettingsRecord
from trivium.providers.interface import Device, Settings

FIXTURES = Path(__file__).parent / "fixtures"
TEXT = (FIXTURES / "profile-v1.json").read_text(encoding="utf-8")


def test_version_1_is_read_and_written_as_it_was(tmp_path):
    profile = Profile.load(FIXTURES / "profile-v1.json")
    cpu, gpu = profile.devices
    assert (profile.machine.cores, cpu.threads, cpu.upload) == (8, 4, None)
    assert gpu.download == CopyCost(0.0002, 5e9)
    assert gpu.device.capabilities == (("features", "shader-f16"), ("limit", "8"))
    settings = Settings("bf16", 2, 3, (("level", "basic"),))
    assert profile.models[0].regions == (
        RegionTiming("onnxruntime:cpu", settings, ("conv", "top_k"), 0.0025),
    )
    profile.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == TEXT.encode()


def test_version_2_holds_the_winner(tmp_path):
    profile = Profile.load(FIXTURES / "profile-v2.json")
    winner = profile.models[0].winner
    assert (winner.tolerance, winner.accuracy, winner.overlap) == (1e-4, {"": {"top1": 0.99}}, True)
    assert [each.operation for each in winner.regions[0].settings.quantisation.layers] == ["conv"]
    profile.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (FIXTURES / "profile-v2.json").read_bytes()


@pytest.mark.parametrize(("live", "saved"), [(Device, DeviceRecord), (Settings, SettingsRecord)])
def test_a_new_field_needs_a_decision_about_the_format(live, saved):
    # These say how one process uses a device, and nothing about the device.
    unsaved = {"on_request", "isolated"}
    names = [field.name for field in dataclasses.fields(live) if field.name not in unsaved]
    assert names == list(saved.__struct_fields__)


def test_a_model_is_found_by_fingerprint_and_shapes():
    profile = Profile.loads(TEXT)
    assert profile.model("abc123", {"scale": [], "image": [1, 3, 8, 8]}) is profile.models[0]
    assert profile.model("abc123", {"scale": (), "image": (2, 3, 8, 8)}) is None
    assert profile.model("other", profile.models[0].shapes) is None


def test_the_made_up_workstation_says_so_and_has_fast_accelerators():
    profile = Profile.load(FIXTURES / "made-up-workstation.json")
    assert profile.made_up
    assert not any(each.measured for each in profile.devices)
    model = MICROBENCHMARKS["convolution"](4)
    seconds = {each.device.id: sum(estimate(model, each).values()) for each in profile.devices}
    assert max(seconds["wgpu:0"], seconds["openvino:npu"]) < seconds["openvino:cpu"] / 3


def edited(place, value):
    tree = parent = json.loads(TEXT)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    return json.dumps(tree)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["devices"], [], "'devices' is empty"),
        (["devices", 1, "device", "id"], "onnxruntime:cpu", "'devices[1].device.id' repeats"),
        (["devices", 1, "device", "precisions"], [], "'devices[1].device.precisions' is"),
        (["devices", 1, "upload"], None, "'devices[1].upload' is missing"),
        (["devices", 0, "upload"], {"latency": 1, "bandwidth": 1}, "'devices[0].upload' is set"),
        (["devices", 1, "upload", "bandwidth"], 0, "'devices[1].upload.bandwidth' is 0"),
        (["devices", 0, "throughput", "matmul"], 0, "'devices[0].throughput.matmul' is 0"),
        (["devices", 0, "threads"], 0, "'devices[0].threads' is 0"),
        (["models", 0, "operations", "wgpu:0", "conv"], -1, "'models[0].operations[\"wgpu:0\"].conv' is -1"),
        (["models", 0, "regions", 0, "device"], "wgpu:1", "'models[0].regions[0].device' names 'wgpu:1'"),
        (["models", 0, "regions", 0, "operations"], [], "'models[0].regions[0].operations' is empty"),
    ],
)
def test_a_mistake_names_its_field(place, value, message):
    with pytest.raises(DataError) as raised:
        Profile.loads(edited(place, value))
    assert message in str(raised.value)


def places(tree, place=()):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield (*place, key)
        yield from places(tree[key], (*place, key))


def mutations(rng):
    values = [None, True, 0, -1, 1.5, 2**64, 1e308, 5e-324, float("nan"), "", "host", "\ud800", [], [[]], {}]
    for place in places(json.loads(TEXT)):
        yield from (edited(place, value) for value in rng.sample(values, 5))
    lines = TEXT.encode().splitlines(keepends=True)
    for _ in range(500):
        at, other = rng.randrange(len(lines)), rng.choice(lines)
        cut = rng.randrange(len(lines[at]))
        garbled = lines[at][:cut] + rng.randbytes(1) + lines[at][cut + 1 :]
        yield b"".join([*lines[:at], rng.choice([b"", other, lines[at] * 2, garbled]), *lines[at + 1 :]])


def test_a_mutated_profile_is_usable_or_a_data_error():
    model, read, refused = MICROBENCHMARKS["depthwise"](1), 0, 0
    for data in mutations(random.Random(0)):
        try:
            profile = Profile.loads(data)
        except DataError:
            refused += 1
            continue
        read += 1
        assert Profile.loads(profile.dumps()) == profile
        assert staleness(profile, [], None)
        assert all(sum(estimate(model, each).values()) > 0 for each in profile.devices)
    assert min(read, refused) > 50
