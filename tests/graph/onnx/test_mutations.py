"""A damaged model either loads and folds, or raises a TriviumError."""

import random

import onnx
import pytest

from tests.graph.building import CONTROL_FLOW, FUNCTIONS, HEADS, floats, parse
from trivium.graph.errors import TriviumError
from trivium.graph.fingerprint import fingerprint
from trivium.graph.onnx import sources
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold, shape_inputs
from trivium.graph.passes.rewrite import equivalent_forms
from trivium.graph.serialize import pack

VISION = """g (float[1, 2, 8, 8] x) => (y)
    <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] s = {1, 1, 2, 2}> {
    a = Pad <mode = "reflect"> (x, pads)
    b = Conv <strides = [2, 2], pads = [1, 1, 1, 1], group = 1> (a, w)
    c = MaxPool <kernel_shape = [2, 2], ceil_mode = 1> (b)
    d = Resize(c, , s)
    e, f = Split <axis = 1, num_outputs = 2> (d)
    h = com.microsoft.FusedMatMul <transB = 1> (e, f)
    y = Flatten <axis = 1> (h) }"""
MODELS = [parse(CONTROL_FLOW), parse(FUNCTIONS), parse(HEADS), parse(VISION, w=floats(2, 2, 1, 1))]
NUMBERS = [0, 1, -1, 2, 3, 7, -5, 255, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def mutate_bytes(proto, generator):
    data = bytearray(proto.SerializeToString())
    for _ in range(generator.randint(1, 3)):
        data[generator.randrange(len(data))] = generator.randrange(256)
    return bytes(data)


def fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields(inner)


def mutate_fields(original, generator):
    """Well-formed protobuf with wrong contents, which gets further than flipped bytes do."""
    proto = onnx.ModelProto.FromString(original.SerializeToString())
    for _ in range(generator.randint(1, 2)):
        found = list(fields(proto))
        message, field = generator.choice(found)
        value = getattr(message, field.name)
        if field.type == field.TYPE_STRING:
            words = [name for each, _ in found if isinstance(each, onnx.NodeProto) for name in each.output]
            new = generator.choice(OPERATORS if field.name == "op_type" else ["", *words])
        elif field.type in (field.TYPE_INT32, field.TYPE_INT64):
            new = generator.choice(NUMBERS if field.type == field.TYPE_INT64 else range(30))
        else:
            new = None
        if field.is_repeated:
            position = generator.randrange(len(value))
            if new is not None and generator.random() < 0.7:
                value[position] = new
            elif generator.random() < 0.5:
                value.append(value[position])
            else:
                del value[position]
        elif new is None:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, new)
    return proto.SerializeToString()


def survives(data):
    try:
        model = fold(load(data))
        shape_inputs(model)
        shapes = {name: model.types[name].shape or () for name in model.inputs}
        model = fold(model, {name: [s if isinstance(s, int) else 2 for s in shapes[name]] for name in shapes})
        for operation in model.operations:
            equivalent_forms(model, operation)
        fingerprint(model), to_proto(model), pack(model)
    except TriviumError:
        return False
    return True


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_fields])
@pytest.mark.parametrize("index", range(len(MODELS)))
def test_mutations(mutate, index, monkeypatch):
    monkeypatch.setattr(sources, "_SCANNED_BYTES", 0)
    outcomes = {survives(mutate(MODELS[index], random.Random(seed))) for seed in range(150)}
    assert outcomes == {True, False}
