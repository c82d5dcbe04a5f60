import functools
import json
import re
import shutil
from pathlib import Path

import pytest

from trivium.cli.commands import COMMANDS
from trivium.mobilenet import mobilenet_v2
from trivium.profiles.estimate import default_profile
from trivium.profiles.profile import Profile
from trivium.providers import registry
from trivium.providers.interface import Missing

ROOT = Path(__file__).resolve().parents[3]
BOTH = "--devices onnxruntime,madeup"


def test_help_and_the_manual_cover_every_command_and_flag(cli, monkeypatch):
    manual = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    overview = cli("").out
    for name in COMMANDS:
        flags = set(re.findall(r"--[a-z][a-z-]+", re.sub(r"\x1b\[.*?m", "", cli(f"{name} --help").out)))
        assert name in overview and f"`trivium {name}" in manual and "--json" in flags
        assert not [flag for flag in flags if flag not in manual]
    assert cli("--version").out.startswith("trivium ")
    assert "frobnicate" in cli("frobnicate", status=2).err


def test_devices_marks_stand_ins_and_says_how_to_get_what_is_missing(cli, made_up):
    provider = made_up(emulated=True)
    provider.devices = lambda emulate: [provider.device, Missing("madeup:1", "no driver", "Install one.")]
    plain = cli("devices").out
    assert "madeup:0" not in plain and "madeup:1: no driver" in plain and "Install one." in plain
    assert "madeup:0 (emulated)" in cli("devices --emulate").out
    assert {d["id"]: d["emulated"] for d in cli("devices --emulate --json").json["devices"]}["madeup:0"]


def test_explain_gives_the_same_plan_in_every_form(cli, models, made_up):
    provider = made_up()
    provider.support = lambda device, model: print("a library's chatter") or {}
    line = f"explain net.onnx {BOTH} --budget 0 --pin MatMul=gpu --pin *=cpu --threads 1"
    explanation = cli(f"{line} --json --html page.html").json
    assert explanation["kinds"] == ["cpu", "gpu"] and len(explanation["cuts"]) == 7
    assert all(
        row["measured"] > 0 and row["settings"] == {"threads": "1"} for row in explanation["subgraphs"]
    )
    assert "pinned by 'MatMul'" in Path("page.html").read_text(encoding="utf-8")
    assert "9 operations in 8 subgraphs" in cli(line).out


def test_bench_sees_a_slow_device_and_traces_it(cli, models, made_up):
    made_up().seconds = lambda operation, precision: 0.01
    line = f"bench net.onnx {BOTH} --prefer gpu --budget 0 --seconds 0"
    result = cli(f"{line} --trace trace.json --json").json
    assert result["trivium"]["devices"] == ["madeup:0"] and result["plain"]["devices"] == ["onnxruntime:cpu"]
    assert result["trivium"]["fastest"] >= 0.09 and result["error"] < 1e-4
    assert result["speedup_quartiles"][0] <= result["speedup"] <= result["speedup_quartiles"][1]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {each["args"]["name"] for each in events if each["name"] == "thread_name"} == {
        "requests",
        "madeup:0",
        "madeup:0 copies",
    }
    assert all(each["dur"] >= 90_000 for each in events if each.get("cat") == "subgraph")
    assert "--seconds" in cli(f"{line} --seconds inf", status=1).err


def test_verify_names_the_first_tensor_that_differs(cli, models, made_up):
    provider = made_up()
    assert cli(f"verify net.onnx {BOTH} --json").json["passed"]
    provider.wrong = {"tanh1_op", "matmul3_op"}
    sound, wrong = cli(f"verify net.onnx {BOTH} --json", status=1).json["devices"]
    assert sound["passed"] and not wrong["passed"]
    assert (wrong["first"]["tensor"], wrong["first"]["operations"]) == ("tanh1", ["tanh1_op"])
    assert "first tensor  'tanh1' differs" in cli(f"verify net.onnx {BOTH}", status=1).out


def test_profile_then_tune_then_run(cli, models):
    printed = cli("profile net.onnx --devices onnxruntime --budget 1 -o target.json --json").out
    profile = Profile.load("target.json")
    assert profile == Profile.loads(printed) and profile.devices[0].measured and profile.models
    assert "saved profile" in cli("tune net.onnx --profile target.json -o plan.json").out
    assert "a saved plan" in cli("explain net.onnx --plan plan.json").out
    assert "another model" in cli("run open.onnx --plan plan.json", status=1).err


def test_profile_shows_each_device_and_its_copies(cli, models, made_up, monkeypatch):
    made_up()
    monkeypatch.setattr("trivium.tuner.offline.measure_device", default_profile)
    shown = cli(f"profile net.onnx {BOTH} --budget 0").out
    assert re.search(r"madeup:0 \(estimated\).*B/s.*GFLOP/s", shown) and "add -o" in shown


def test_tune_plans_for_hardware_that_is_not_here(cli, models):
    shutil.copy(ROOT / "tests" / "profiles" / "fixtures" / "made-up-workstation.json", "target.json")
    explanation = cli("tune net.onnx --profile target.json --prefer npu -o plan.json --json").json
    assert "npu" in explanation["kinds"] and "made-up" in explanation["origin"]
    assert "the plan needs 'openvino:npu'" in cli("run net.onnx --plan plan.json --devices cpu", status=1).err


def test_made_up_inputs_take_the_shapes_of_a_saved_plan(cli, models, made_up):
    made_up()
    cli(f"tune open.onnx {BOTH} --prefer gpu --shape a=3x5 --budget 0 -o plan.json")
    result = cli("run open.onnx --plan plan.json --json").json
    assert result["kinds"] == ["gpu"] and result["outputs"]["y"]["shape"] == [3, 5]


@pytest.mark.parametrize("clearing", ["clear", "--clear"])
def test_the_cache_is_shown_and_cleared(cli, models, cache_dir, clearing):
    cli("run net.onnx --budget 0 --devices onnxruntime")
    shown = cli("cache --json").json
    assert shown["path"] == str(cache_dir) and shown["kinds"]["plans"]["entries"] == 1
    assert "Removed" in cli(f"cache {clearing}").out
    assert "empty" in cli("cache").out


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr("trivium.cli.demo.mobilenet_v2", functools.partial(mobilenet_v2, size=32, width=0.25))
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    return "demo --budget 0 --seconds 0"


def test_the_demo_splits_over_all_three_kinds(cli, small_demo, gpu):
    result = cli(f"{small_demo} --json").json
    assert not result["tuned"]["emulated"] and result["bench"]["speedup"] > 0
    assert result["split"]["kinds"] == ["cpu", "gpu", "npu"]
    assert result["split"]["error"] <= result["split"]["tolerance"]


def test_the_demo_goes_on_without_a_gpu(cli, small_demo, made_up):
    made_up("wgpu").devices = lambda emulate: [Missing("wgpu GPU", "no adapter", "Install a Vulkan driver.")]
    if any(device.kind == "gpu" for device in registry.discover(emulate=True).devices):
        pytest.skip("another provider has a GPU here")
    shown = cli(small_demo).out
    assert "Install a Vulkan driver." in shown and "plain onnxruntime" in shown and "openvino:npu" in shown
