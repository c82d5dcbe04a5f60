"""Saved plans survive editors and hand edits, and a mistake names its field."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.partitioner.problems import CPU, GPU, problem_of, task
from trivium.graph.errors import DataError
from trivium.graph.quantisation.recipe import Layer, Quantisation, Rounded, Rounding
from trivium.partitioner.assemble import from_groups
from trivium.partitioner.check import check_plan
from trivium.partitioner.plan_file import SavedBucket, SavedPlan, dumps, load, loads, save
from trivium.providers.interface import Settings

FIXTURE = Path(__file__).parent / "fixtures" / "plan-v1.json"
PROBLEM = problem_of(
    task("conv", cpu=1, gpu=0.25),
    task("relu", "conv", cpu=1, gpu=0.25),
    task("größe", "relu", cpu=1),
    devices=(CPU, replace(GPU, precisions=("f32", "f16"), memory=4096, capabilities=(("f16", "yes"),))),
)
PLAN = from_groups(
    PROBLEM, [("gpu", ["conv", "relu"], Settings("f16")), ("cpu", ["größe"], Settings(threads=2))]
)
SAVED = SavedPlan.of(
    replace(PLAN, overlap=True),
    fingerprint="0123abcd",
    shapes={"x": (1, 3), "target": (2,)},
    values={"target": np.array([-1, 3], np.int64)},
    rewrites={"conv": "explicit-padding"},
    tolerance=0.01,
    origin="estimated from a made-up profile",
)
ON_GPU = from_groups(PROBLEM, [("gpu", ["conv"], Settings()), ("cpu", ["relu", "größe"], Settings())])
BUCKETED = SAVED.with_buckets(
    [
        SavedBucket(SavedPlan.of(ON_GPU, fingerprint="0123abcd", shapes={"x": (8, 3)}), least_work=100),
        SavedBucket(SavedPlan.of(ON_GPU, fingerprint="0123abcd"), most_work=5000),
    ]
)
TEXT = dumps(SAVED)


def test_version_1_is_still_read():
    assert load(FIXTURE) == SAVED


def test_version_2_holds_buckets():
    assert load(FIXTURE.with_name("plan-v2.json")) == loads(dumps(BUCKETED)) == BUCKETED
    with pytest.raises(DataError, match=r"buckets\[0\].least_work"):
        loads(dumps(BUCKETED).replace('"least_work": 100', '"least_work": -1'))


def test_version_2_holds_a_goal_and_its_calibration():
    saved = load(FIXTURE.with_name("plan-v2-quantised.json"))
    layer = Layer("conv", 4, Rounding(0.5, 3), "AACAPw==", "AAAAQA==", "AABAQA==", Rounding(0.25))
    assert saved.subgraphs[0].settings.quantisation == Quantisation((layer,), (Rounded("x", Rounding(2.0)),))
    assert saved.accuracy == {"": {"cosine": 0.99}}
    assert loads(dumps(saved)) == saved


def test_a_saved_plan_rebuilds_the_plan(tmp_path):
    save(tmp_path / "plan.json", SAVED)
    assert from_groups(PROBLEM, load(tmp_path / "plan.json").groups) == PLAN


def test_open_shapes_stay_open():
    saved = SavedPlan.of(PLAN, fingerprint="f")
    assert loads(dumps(saved)) == saved and saved.shapes is None


@pytest.mark.parametrize(
    "array",
    [
        np.array(True),
        np.array([-(2**63), 2**63 - 1]),
        np.array([[0.1, -np.inf]], np.float32),
        np.zeros((0, 2), np.uint8),
    ],
)
def test_values_come_back_exactly(array):
    saved = replace(SAVED, values={"target": array})
    np.testing.assert_array_equal(loads(dumps(saved)).values["target"], array, strict=True)
    assert saved != SAVED


def test_an_operation_is_moved_by_moving_its_name():
    document = json.loads(TEXT)
    document["subgraphs"][0]["operations"].remove("relu")
    document["subgraphs"].insert(0, {"device": "cpu", "operations": ["relu"]})
    plan = from_groups(PROBLEM, loads(json.dumps(document)).groups)
    check_plan(PROBLEM, plan)
    assert [each.tensor for each in plan.transfers] == ["x", "conv"]


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        json.dumps(json.loads(TEXT), sort_keys=True),
    ],
    ids=["utf-8", "utf-8 mark", "utf-16", "utf-16 big-endian", "marked text", "crlf", "reordered"],
)
def test_how_an_editor_saves_it_changes_nothing(data):
    assert loads(data) == SAVED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"tolerance"', '"tolerence"', "'tolerence' is unknown. Did you mean 'tolerance'"),
        ('"overlap": true', '"overlap": true, "overlap": false', "'overlap' appears twice"),
        ('"overlap": true', '"overlap": "yes"', "field 'overlap'"),
        ('"threads": 2', '"threads": 0', r"subgraphs\[1\].settings.threads"),
        ('"precision": "f16"', '"precision": "fp16"', r"subgraphs\[0\].settings.precision.*expected one of"),
        ('"precision": "f16"', '"precision": "bf16"', r"subgraphs\[0\].settings.precision.*which gpu lacks"),
        ('"größe"', '"relu"', r"'relu' is listed twice.*subgraphs\[0\].operations\[1\].*subgraphs\[1\]"),
        ('"id": "cpu"', '"id": "gpu"', r"devices\[1\].id"),
        ('"relu"', '"relu",', r"line \d\d"),
        ('"fingerprint": "0123abcd",', "", "'fingerprint' is missing"),
        ('"-1 3"', '"-1"', "values.target.elements"),
        ('"-1 3"', '"-1 3.5"', "values.target.elements"),
        ('"int64"', '"uint8"', "values.target.elements"),
        ('"int64"', '"object"', "values.target.dtype"),
        ('"version": 2', '"version": 3, "new": 1', "format version 3.*Upgrade"),
    ],
)
def test_a_mistake_names_its_field(old, new, message):
    assert old in TEXT
    with pytest.raises(DataError, match=f"'plan.json'.*{message}"):
        loads(TEXT.replace(old, new, 1), "plan.json")


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def mutated(draw):
    if draw.random() < 0.5:
        data = bytearray(TEXT.encode())
        start = draw.randrange(len(data))
        data[start : start + draw.choice([0, 1, 1, 20])] = draw.choice(
            [b"", b"-", b"9", b'"', b",", draw.randbytes(1)]
        )
        return bytes(data)
    document = json.loads(TEXT)
    parent, key = draw.choice(list(places(document)))
    parent[key] = draw.choice(
        [None, True, -1, 0, 1.5, 2**62, 10**400, float("nan"), "", "cpu", [], [[]], {}, {"": 1}]
    )
    return json.dumps(document)


def test_a_damaged_file_is_refused_or_read_as_a_plan_that_can_be_saved_again():
    draw, refused = random.Random(0), 0
    for _ in range(1500):
        try:
            saved = loads(mutated(draw))
        except DataError:
            refused += 1
        else:
            assert loads(dumps(saved)) == saved
    assert 750 < refused < 1500
