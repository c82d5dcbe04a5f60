"""Plans that are cached, saved, edited by hand, or made from another machine's profile."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, perceptron
from trivium.graph.onnx.load import load
from trivium.partitioner import plan_file
from trivium.profiles.cache import Cache
from trivium.profiles.estimate import default_profile
from trivium.profiles.machine import Machine
from trivium.profiles.profile import Profile, RegionTiming
from trivium.providers.interface import Settings
from trivium.tuner import search
from trivium.tuner.budget import Budget
from trivium.tuner.candidates import splits
from trivium.tuner.inventory import Inventory
from trivium.tuner.offline import plan_from_profile, profile_model
from trivium.tuner.options import CompileOptions, ContextOptions
from trivium.tuner.tuner import Tuner
from trivium.tuner.verify.audit import audit

MODEL, INPUTS = perceptron(2), {"x": normal(128, 256, seed=9)}
WORKSTATION = Path(__file__).parents[1] / "profiles" / "fixtures" / "made-up-workstation.json"


@pytest.fixture
def races(monkeypatch):
    """Has an entry for each time that anything is timed."""
    started, race = [], search.paired
    monkeypatch.setattr(search, "paired", lambda *given, **more: started.append(1) or race(*given, **more))
    return started


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def shape_of(graph):
    return [(each.device.id, each.operations, each.settings) for each in graph.plan.subgraphs]


def profiled(model, feed, budget, devices=("cpu",)):
    inventory = Inventory(ContextOptions(devices=devices))
    machine = Profile(Machine.current(), tuple(map(default_profile, inventory.allowed)))
    timings = profile_model(Tuner(load(model), inventory, CompileOptions(), Cache()), [feed], machine, budget)
    return Profile(machine.machine, machine.devices, (timings,))


def won_by(profile, operations):
    """The profile, had these operations won on onnxruntime."""
    (timings,) = profile.models
    region = RegionTiming("onnxruntime:cpu", Settings(), operations, 1.0)
    timings = dataclasses.replace(timings, winner=dataclasses.replace(timings.winner, regions=(region,)))
    return dataclasses.replace(profile, models=(timings,))


def test_a_second_compile_takes_the_cached_plan_and_a_damaged_one_is_rebuilt(cache_dir, races):
    first = trivium.compile(MODEL, devices=["onnxruntime:cpu"])
    races.clear()
    second = trivium.compile(MODEL, devices=["onnxruntime:cpu"])
    assert not races and shape_of(second) == shape_of(first) and "cache" in second.explain()
    for file in cache_dir.rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:-7])
    assert_right(trivium.compile(MODEL, devices=["onnxruntime:cpu"]), MODEL, INPUTS)
    assert races


def test_a_plan_from_estimates_does_not_stand_in_for_a_measured_one(cache_dir, races):
    trivium.compile(MODEL, devices=["onnxruntime:cpu"], budget=0)
    assert not races
    trivium.compile(MODEL, devices=["onnxruntime:cpu"])
    assert races


def test_a_cached_plan_is_checked_again_on_new_samples(made_up):
    gpu = made_up()
    assert trivium.compile(MODEL, prefer="madeup", budget=0, samples=[INPUTS]).devices == ["gpu"]
    gpu.wrong = {"y_op"}
    graph = trivium.compile(MODEL, prefer="madeup", budget=0, samples=[{"x": normal(128, 256)}])
    assert graph.devices == ["cpu", "gpu"]


def test_a_saved_plan_applies_without_measuring_and_may_be_edited(made_up, path, races):
    made_up()
    tuned = trivium.compile(MODEL, pin={"*0_op": "madeup", "*": "onnxruntime:cpu"}, budget=0)
    tuned.save_plan(path)
    assert shape_of(trivium.compile(MODEL, plan=path)) == shape_of(tuned)
    document = json.loads(path.read_text())
    document["subgraphs"][0]["operations"].append(document["subgraphs"][1]["operations"].pop(0))
    path.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(document, indent=1, sort_keys=True).replace("\n", "\r\n").encode()
    )
    graph = trivium.compile(MODEL, plan=path)
    assert [each.tensor for each in graph.plan.transfers] == ["x", "matmul1"]
    assert_right(graph, MODEL, INPUTS)
    assert not races


def test_a_saved_plan_is_refused_with_the_cause(made_up, path):
    gpu = made_up()
    trivium.compile(MODEL, devices=["madeup"], budget=0).save_plan(path)
    with pytest.raises(trivium.DataError, match="another model"):
        trivium.compile(perceptron(3), plan=path)
    with pytest.raises(trivium.DeviceError, match=r"needs 'madeup:0'.*rules out"):
        trivium.compile(MODEL, plan=path, accelerated=False)
    gpu.wrong = {"Tanh"}
    with pytest.raises(trivium.UnsupportedError, match="not within tolerance"):
        trivium.compile(MODEL, plan=path)
    gpu.refused = {"Tanh"}
    with pytest.raises(trivium.DataError, match="'tanh0_op' on madeup:0, which refuses it"):
        trivium.compile(MODEL, plan=path)
    path.write_text(path.read_text().replace("madeup:0", "madeup:1"))
    with pytest.raises(trivium.DeviceError, match=r"needs 'madeup:1'.*matches no device"):
        trivium.compile(MODEL, plan=path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"device": "cpu"}, "not one device's id. Write 'onnxruntime:cpu' or"),
        ({"device": "numpy:cpu", "settings": {"options": {"narrow": "on"}}}, "no option 'narrow'"),
    ],
)
def test_a_mistaken_edit_is_named(cache_dir, path, edit, message):
    trivium.compile(MODEL, devices=["onnxruntime"], budget=0).save_plan(path)
    document = json.loads(path.read_text())
    document["subgraphs"][0] |= edit
    path.write_text(json.dumps(document))
    with pytest.raises(trivium.TriviumError, match=message):
        trivium.compile(MODEL, plan=path, devices=["cpu"])


def test_a_profile_of_another_model_or_thread_count_is_noted(cache_dir):
    assert (
        "no timings of this model" in trivium.compile(MODEL, profile=WORKSTATION, devices=["cpu"]).explain()
    )
    options = CompileOptions(profile=Profile.load(WORKSTATION))
    for threads in (None, 3):
        outcome = plan_from_profile(load(MODEL), ContextOptions(("cpu",), threads=threads), options, Cache())
        assert any("threads=3" in note for note in outcome.tuning.notes) == bool(threads)


def test_a_plan_for_one_length_serves_the_others_too(made_up, path, races):
    made_up()
    model = parse("g (float[n] x) => (float[n] y) { y = Tanh(x) }")
    trivium.compile(model, devices=["madeup"], samples=[{"x": normal(4)}]).save_plan(path)
    graph = trivium.compile(model, plan=path)
    for length, kind in ((4, "gpu"), (5, "cpu"), (4, "gpu")):
        assert_right(graph, model, {"x": normal(length)})
        assert graph.devices == [kind]
    assert not races


def test_a_made_up_workstations_profile_gives_a_mixed_plan_that_runs_on_the_stand_ins(gpu, path, races):
    model = parse(
        """g (float[1, 256, 32, 32] x) => (float[1, 256, 1024] y) {
            a = Conv<pads = [2, 2, 2, 2]>(x, k)  b = Relu(a)  c = Conv<pads = [2, 2, 2, 2]>(b, k)
            r = Reshape(c, shape)  m = MatMul(r, w)  n = Softmax(m)  y = MatMul(n, w) }""",
        k=normal(256, 256, 5, 5, scale=0.01),
        shape=np.array([1, 256, 1024]),
        w=normal(1024, 1024, scale=0.03),
    )
    profile = Profile.load(WORKSTATION)
    assert profile.made_up
    options = CompileOptions(tolerance=1e-2, profile=profile)
    outcome = plan_from_profile(load(model), ContextOptions(), options, Cache())
    assert len(outcome.plan.kinds) > 1
    plan_file.save(path, outcome.saved())
    graph = trivium.compile(model, plan=path, emulate=True)
    assert graph.devices == list(outcome.plan.kinds)
    assert "made-up" in graph.explain() and "emulated" in graph.explain()
    assert_right(graph, model, {"x": normal(1, 256, 32, 32)}, 1e-2)
    assert not races


def test_a_profile_carries_timings_and_verdicts_to_the_plan_and_goes_stale(made_up, tmp_path, races):
    made_up("sound").seconds = lambda operation, precision: 0.01 * (operation.name == "matmul0_op")
    made_up("hasty").wrong = {"y_op"}
    profile = profiled(MODEL, INPUTS, Budget(30), ("sound", "hasty"))
    assert "verification" in profile.models[0].refusals["hasty:0"]["y_op"]
    file = tmp_path / "profile.json"
    profile.save(file)
    races.clear()
    graph = trivium.compile(MODEL, devices=["sound", "hasty"], profile=file)
    assert graph.plan.placement["y_op"].provider == "sound" and not races
    file.write_text(file.read_text().replace('"driver": ""', '"driver": "0.9"'))
    with pytest.warns(RuntimeWarning, match=r"stale.*driver"):
        trivium.compile(MODEL, devices=["sound", "hasty"], profile=file)


def test_a_profiles_winner_that_ran_the_model_unfolded_is_deployed_so(cache_dir, path):
    model = parse("g (float[n, 4] x) => (y) { s = Shape(x)  a = Tanh(x)  y = Reshape(a, s) }")
    feed, names = {"x": normal(2, 4)}, ("s_op", "a_op", "y_op")
    options = CompileOptions(profile=won_by(profiled(model, feed, Budget(0)), names))
    plan_file.save(path, plan_from_profile(load(model), ContextOptions(), options, Cache()).saved())
    graph = trivium.compile(model, plan=path, samples=feed)
    assert_right(graph, model, feed)
    assert shape_of(graph) == [("onnxruntime:cpu", names, Settings())]


def test_an_unfolded_winner_gives_way_where_the_devices_need_fixed_shapes(cache_dir, path):
    model = parse("g (float[b, n] x) => (y) { s = Shape(x)  a = Reshape(x, s)  b = Squeeze(a)  y = Tanh(b) }")
    feed = {"x": normal(1, 5)}
    won_by(profiled(model, feed, Budget(0)), ("s_op", "a_op", "b_op", "y_op")).save(path)
    assert_right(trivium.compile(model, profile=path, devices=["openvino:cpu"], samples=feed), model, feed)


@pytest.mark.parametrize(
    ("last", "device", "is_open"),
    [
        ("y = NonZero(a)", "onnxruntime:cpu", True),
        ("y = Tanh(a)", "onnxruntime:cpu", False),
        ("c = Squeeze(a)  y = NonZero(c)", "openvino:cpu", False),
    ],
)
def test_a_profile_leaves_shapes_open_where_they_depend_on_data_if_it_can(
    cache_dir, path, last, device, is_open
):
    body = "s = Shape(x)  f = Cast <to = 1> (s)  m = ReduceMax <keepdims = 0> (f)  a = Mul(x, m)"
    model, feed = parse(f"g (float[b, n] x) => (y) {{ {body}  {last} }}"), {"x": normal(1, 5)}
    profile = profiled(model, feed, Budget(0), (device,))
    assert profile.models[0].shapes == {"x": (1, 5)}
    planned = plan_from_profile(load(model), ContextOptions(), CompileOptions(profile=profile), Cache())
    assert (planned.saved().shapes is None) == is_open
    profile.save(path)
    assert_right(trivium.compile(model, profile=path, devices=[device], samples=feed), model, feed)


def test_timing_each_operation_takes_nothing_from_a_profiles_race(cache_dir, monkeypatch):
    budget, left = Budget(1000), []

    def slowly(search, device):
        left.append(search.budget.remaining)
        search.budget.charge(400)
        yield from ()

    monkeypatch.setattr(splits, "_profile", slowly)
    profiled(MODEL, INPUTS, budget)
    assert len(left) == 2 and min(left[1], budget.remaining) > 900


def test_an_audit_names_the_first_tensor_that_differs(made_up):
    made_up().wrong = {"tanh0_op", "y_op"}
    tuner = Tuner(
        load(MODEL), Inventory(ContextOptions(devices=("openvino:cpu", "madeup"))), CompileOptions(), Cache()
    )
    sound, faulty = audit(tuner, [INPUTS], Budget(30))
    assert sound.passed and not faulty.passed
    assert faulty.first.difference.tensor == "tanh0"
