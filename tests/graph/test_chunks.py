"""A step is cut into chunks only where the model shows that its positions meet in causal attention alone."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.decoders import decoder, steps
from trivium.graph.onnx.load import load
from trivium.graph.padding.chunks import Chunking, UnchunkableError
from trivium.graph.passes.fold import fold
from trivium.graph.state.pairs import find_carried


def chunking_of(proto):
    model = fold(load(proto))
    return Chunking.of(dataclasses.replace(model, carried=find_carried(model)), "input_ids")


def with_logits_from(*nodes, **constants):
    """The decoder, with nodes that make its logits from "plain", which were its logits."""
    model = decoder("group_query")
    model.graph.node[-1].output[0] = "plain"
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), n) for n, v in constants.items())
    return model


def test_a_decoder_with_group_query_attention_can_be_cut():
    chunking = chunking_of(decoder("group_query"))
    assert (chunking.mask, chunking.inputs, chunking.outputs) == (
        "attention_mask",
        {"input_ids": 1},
        {"logits": 1},
    )


@pytest.mark.parametrize("kind", ["concat", "attention"])
def test_a_cache_whose_shape_is_its_length_cannot(kind):
    with pytest.raises(UnchunkableError, match="cannot take a cache with spare room"):
        chunking_of(decoder(kind))


def test_nor_can_positions_that_meet_elsewhere():
    model = with_logits_from(helper.make_node("CumSum", ["plain", "along"], ["logits"]), along=1)
    with pytest.raises(UnchunkableError, match="CumSum"):
        chunking_of(model)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("attention_mask", "computed from input 'attention_mask'"),
        ("present.0.key", "is read outside"),
        ("input_ids", "uses that size as a number"),
    ],
)
def test_nor_can_logits_that_depend_on_a_length(name, message):
    model = with_logits_from(
        helper.make_node("Size", [name], ["size"]),
        helper.make_node("Cast", ["size"], ["factor"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["plain", "factor"], ["logits"]),
    )
    with pytest.raises(UnchunkableError, match=message):
        chunking_of(model)


def test_nor_can_lengths_that_are_not_the_masks_sum():
    model = decoder("group_query")
    next(each for each in model.graph.node if each.op_type == "Sub").op_type = "Add"
    with pytest.raises(UnchunkableError, match="not the sum of a mask"):
        chunking_of(model)


def test_only_one_sequence_with_nothing_hidden_is_cut():
    model = decoder("group_query")
    chunking, (_, feed) = chunking_of(model), steps(model, [3, 5])
    feed |= {each.input: np.zeros((1, 2, 3, 16), np.float32) for each in chunking.caches}
    assert chunking.cached(feed) == 3
    assert chunking.cached(feed | {"attention_mask": np.array([[1] * 7 + [0]])}) is None
    assert chunking.cached(feed | {"attention_mask": np.ones((1, 9), np.int64)}) is None
    assert chunking.cached({name: np.concatenate([x, x]) for name, x in feed.items()}) is None
