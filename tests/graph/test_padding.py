"""Whatever the analysis allows leaves the real engines' answers as they are, and it allows what it should."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graph.building import floats, parse
from tests.graph.open_models import HARMLESS, RISKY, layered, opened_node_cases, random_layers, request
from tests.providers.running import REFERENCE, prepare
from trivium.graph.errors import TriviumError
from trivium.graph.onnx.load import load
from trivium.graph.padding import Padding
from trivium.graph.passes.fold import fold
from trivium.graph.symbolic import Symbol

BATCH, LENGTH = Symbol("x", 0), Symbol("x", 1)


def runner(model, device=REFERENCE):
    run = prepare(device, model)
    return lambda feed: dict(zip(model.outputs, run(*(feed[name] for name in model.inputs)), strict=True))


def agree(actual, expected):
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True
    )


def assert_harmless(model, device=REFERENCE):
    padding, run = Padding(model), runner(model, device)
    for batch, length in ((1, 1), (2, 5)):
        feed = request(batch, length)
        grown = padding.pad(feed, {each: padding.lengths(feed)[each] + 3 for each in padding.paddable})
        assert agree(padding.cut(run(grown), feed)["y"], run(feed)["y"])
        assert padding.verify(feed, run, agree)
    if padding.rows is not None:
        feeds = [request(2, 3), request(1, 6), request(3, 6), request(1, 1)]
        feeds = [feed for feed in feeds if padding.kind(feed) == padding.kind(feeds[1])]
        answers = padding.split(run(padding.merge(feeds)), feeds)
        assert all(agree(answer["y"], run(feed)["y"]) for answer, feed in zip(answers, feeds, strict=True))


@pytest.mark.parametrize("seed", range(6 * len(RISKY)))
def test_what_is_allowed_in_a_random_model_is_harmless(seed):
    assert_harmless(layered(*random_layers(seed), seed=seed))


@pytest.mark.parametrize("layer", HARMLESS)
def test_masks_and_causal_order_allow_padding_and_merging(layer):
    model = layered("dense", layer, "dense")
    padding = Padding(model)
    assert (padding.paddable, padding.rows) == ((BATCH, LENGTH), BATCH)
    assert_harmless(model)


def test_each_operator_that_allows_padding_ignores_junk():
    checked, wrong = 0, []
    for case, model, feed in opened_node_cases():
        padding = Padding(model)
        lengths = padding.lengths(feed)
        if lengths is None or not padding.paddable:
            continue
        try:
            run = runner(model)
            expected = run(feed)
            for symbol in padding.paddable:
                if padded := padding.pad(feed, {symbol: lengths[symbol] + 2}, np.random.default_rng(0)):
                    answer, checked = padding.cut(run(padded), feed), checked + 1
                    wrong += [
                        (case.name, symbol) for name in answer if not agree(answer[name], expected[name])
                    ]
        except TriviumError:
            # onnxruntime lacks the operator, or a constant operand holds an open size to its own.
            continue
    assert not wrong and checked > 900


def test_openvino_agrees():
    assert_harmless(layered("embed_places", "attend_masked", "attend_causally", "normalise"), "openvino:cpu")


@pytest.mark.parametrize(
    ("layer", "operation", "cause"),
    [
        ("centre", "mean", "combines the elements"),
        ("attend", "softmax", "no mask hides"),
        ("attend_weakly_masked", "softmax", "no mask hides"),
        ("attend_with_masked_queries", "softmax", "no mask hides"),
        ("attend_to_the_future", "softmax", "no mask hides"),
        ("attend_strictly_to_the_past", "softmax", "no mask hides"),
        ("convolve", "convolution", "past the edge"),
        ("scale_by_length", "scale", "uses that size as a number"),
    ],
)
def test_the_operation_that_forbids_padding_is_named(layer, operation, cause):
    model = layered("dense", layer)
    padding = Padding(model)
    obstacle = padding.axes[LENGTH].obstacle
    assert obstacle.operation == operation and cause in str(obstacle)
    assert padding.pad(request(1, 4), {LENGTH: 8}) is None
    assert padding.rows == BATCH
    assert padding.kind(request(1, 4)) == padding.kind(request(2, 4)) != padding.kind(request(1, 5))

    # Had the analysis been wrong, junk in the padding would have shown it.
    wrong = Padding(layered("dense", "attend_masked"))
    assert not wrong.verify(request(2, 5), runner(model), agree)


@pytest.mark.parametrize("layer", ["quantise", "centre_rows", "embed_rows"])
def test_rows_that_affect_each_other_are_not_merged(layer):
    padding = Padding(layered("attend_masked", layer))
    assert padding.rows is None and padding.why_not_rows.operation is not None
    assert padding.kind(request(1, 4)) is None
    assert not Padding(layered("attend_masked")).verify(request(2, 5), runner(padding.sizes.model), agree)


def test_a_row_that_is_masked_from_the_start_is_not_padded():
    """Its softmax is uniform, so it would spread over the padding."""
    padding, feed = Padding(layered("attend_masked")), request(2, 4)
    feed["mask"][1] = 0
    assert padding.axes[LENGTH].mask == "mask"
    assert padding.pad(feed, {LENGTH: 8}) is None
    assert padding.kind(feed) != padding.kind(request(2, 4))
    assert padding.pad(feed, {BATCH: 4})["x"].shape == (4, 4, 4)


def test_padding_stops_at_the_end_of_a_table_of_positions():
    padding = Padding(layered("embed_places"))
    assert padding.pad(request(1, 4), {LENGTH: 64}) is not None
    assert padding.pad(request(1, 4), {LENGTH: 65}) is None


def test_inputs_that_are_broadcast_or_empty_run_as_they_are():
    padding = Padding(layered("dense"))
    assert padding.kind(request(3, 4) | {"mask": np.ones((1, 4), np.int64)}) is None
    assert padding.kind(request(0, 4)) is None


def test_an_input_without_rows_must_be_the_same_for_all():
    model = fold(load(parse("g (float[n, 2] x, float[2] scale) => (float[n, 2] y) { y = Mul(x, scale) }")))
    padding, scale = Padding(model), floats(2)
    first, second = {"x": floats(1, 2), "scale": scale}, {"x": floats(3, 2), "scale": scale}
    assert padding.kind(first) == padding.kind(second) != padding.kind(second | {"scale": 2 * scale})
    assert padding.merge([first, second])["x"].shape == (4, 2)


def test_dimensions_of_one_name_are_padded_apart():
    text = "g (float[n, 2] x, float[n, 2] z) => (float[n, n] y) { t = Transpose(z)  y = MatMul(x, t) }"
    model = fold(load(parse(text)))
    padding, feed, run = Padding(model), {"x": floats(3, 2), "z": floats(2, 2)}, runner(model)
    padded = padding.pad(feed, {Symbol("x", 0): 4, Symbol("z", 0): 8})
    assert run(padded)["y"].shape == (4, 8)
    assert agree(padding.cut(run(padded), feed)["y"], feed["x"] @ feed["z"].T)


def test_an_unknown_operator_forbids_padding():
    model = layered("dense")
    unknown = [replace(each, domain="local") if each.op_type == "Tanh" else each for each in model.operations]
    padding = Padding(replace(model, operations=tuple(unknown)))
    assert not padding.paddable and "Tanh" in str(padding.why_not_rows)
