"""The sweep's cases: random operations, onnx's node tests on hard values, and near misses of patterns.

A family is a function from a seed to a `Trial`.
"""

import ast
import functools
import inspect
import re
import zlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from tests.node_cases import node_cases
from tests.providers.wgpu.operators import layer_cases, tensor_cases
from tests.providers.wgpu.operators.drawing import describe
from tests.sweep import boundaries
from tests.sweep.patterns import INPUTS, PATTERNS
from tests.sweep.truth import EXACT, GATED, LEVEL_OFF, is_float, names
from tests.sweep.values import HardDraw, hard_floats

# Inputs that hold settings, which have to stay valid.
_SETTINGS = re.compile(r".*scales?|roi|rois|ratio|depth|.*threshold|start|limit|delta|.*var|indices|.*hertz")
_ANY_MAGNITUDE = (EXACT | LEVEL_OFF | GATED) - names(
    "CausalConvWithState GeGLU GlobalMaxPool MaxPool SwiGLU"
) | names("""
    Acos Acosh Add Asin Asinh Atan Atanh Cos Cosh Div Exp Expm1 LeakyRelu Log Log1p Mul Pow PRelu
    QuantizeLinear Reciprocal Shrink Sin Sinh Softsign Sqrt Sub Tan
""")
_CONSTANT = re.compile(r"#(\[[^]]*\]|[us]?[-\d.e]+)|@([+s]?)\(([^)]*)\)")


@dataclass
class Trial:
    proto: onnx.ModelProto
    feeds: dict

    def __str__(self):
        small = {x.name: numpy_helper.to_array(x) for x in self.proto.graph.initializer}
        arrays = [
            f"{name}={x.tolist() if x.size < 9 else f'{x.dtype}{list(x.shape)}'}"
            for name, x in (self.feeds | small).items()
        ]
        nodes = [" ".join(onnx.printer.to_text(node).split()) for node in self.proto.graph.node]
        return f"{'; '.join(nodes)} with {' '.join(arrays)}"


@functools.cache
def families():
    found = {}
    for module in (tensor_cases, layer_cases, boundaries):
        for name, drawer in inspect.getmembers(module, inspect.isfunction):
            if drawer.__module__ == module.__name__ and not name.startswith("_"):
                found[f"random/{name}"] = functools.partial(_drawn, drawer)
    for op_type, cases in sorted(_node_tests().items()):
        found[f"node/{op_type}"] = functools.partial(_node_test, op_type, cases)
    for name, text in PATTERNS.items():
        found[f"pattern/{name}"] = functools.partial(_near_miss, text)
    return found


def _random(text, seed):
    return np.random.default_rng([zlib.crc32(text.encode()), seed])


def _drawn(drawer, seed):
    with np.errstate(all="ignore"):
        case = drawer(HardDraw(seed))
    return Trial(case.proto, case.feeds)


def _node_tests():
    """The cases of one operation on tensors of numbers, by operator."""
    found = {}
    for case in node_cases().values():
        arrays = (*case.inputs.values(), *case.outputs)
        if "expanded" not in case.name and all(_is_plain(array) for array in arrays):
            nodes = onnx.load_from_string(case.model).graph.node
            if len(nodes) == 1 and case.inputs and not re.match("Random|Bernoulli|Multino", nodes[0].op_type):
                found.setdefault(nodes[0].op_type, []).append(case)
    return found


def _is_plain(array):
    return isinstance(array, np.ndarray) and array.dtype.kind in "fiub" and array.size < 5000


def _node_test(op_type, cases, seed):
    random = _random(op_type, seed)
    case = cases[(seed + zlib.crc32(op_type.encode())) % len(cases)]
    proto, feeds = onnx.load_from_string(case.model), dict(case.inputs)
    (node,) = proto.graph.node
    version = next(each.version for each in proto.opset_import if each.domain == node.domain)
    formals = [each.name for each in onnx.defs.get_schema(op_type, version, node.domain).inputs]
    for position, name in enumerate(node.input):
        if name not in feeds:
            continue
        array, formal = feeds[name], formals[min(position, len(formals) - 1)]
        is_data = is_float(array) and not _SETTINGS.fullmatch(formal)
        if is_data and (position == 0 or random.random() < 0.6):
            shape = (67,) if len(feeds) == 1 and not node.attribute and array.ndim == 1 else array.shape
            feeds[name] = hard_floats(random, shape, array.dtype, extreme=op_type in _ANY_MAGNITUDE)
        if position and random.random() < (0.4 if is_data else 0.8):
            proto.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    return declared(proto, feeds)


def declared(proto, feeds):
    del proto.graph.input[:]
    proto.graph.input.extend(describe(name, array) for name, array in feeds.items())
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    return Trial(proto, feeds)


def from_text(text, random, inputs=INPUTS):
    """The model that a pattern's text stands for, with no inputs declared yet, and its inputs' names."""
    constants = {}

    def constant(match):
        literal, kind, shape = match.groups()
        if literal is None:
            shape = ast.literal_eval(f"({shape},)")
            value = random.standard_normal(shape).astype(np.float32) / np.float32(3)
            value = {"": value, "+": np.abs(value) + np.float32(0.01), "s": (value * 50).astype(np.int8)}[
                kind
            ]
        elif literal[0] in "us":
            value = np.array(int(literal[1:]), np.uint8 if literal[0] == "u" else np.int8)
        else:
            value = np.array(ast.literal_eval(literal), np.int64 if literal[0] == "[" else np.float32)
        constants[f"constant{len(constants)}"] = value
        return f"constant{len(constants) - 1}"

    body = _CONSTANT.sub(constant, text)
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g () => (y) {{ {body} }}')
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    read = {name for node in proto.graph.node for name in node.input}
    return proto, [name for name in inputs if name in read]


def _near_miss(text, seed):
    random = _random(text, seed)
    proto, inputs = from_text(text, random)
    feeds = {name: hard_floats(random, INPUTS[name]) for name in inputs}
    if seed % 4:
        _MUTATIONS[random.integers(len(_MUTATIONS))](proto.graph, random, feeds)
    return declared(proto, feeds)


def _change_constant(graph, random, data_type, change):
    """Does nothing if the pattern has no such constant."""
    found = [x for x in graph.initializer if x.data_type == data_type and np.prod(x.dims) < 9]
    for tensor in random.permutation(np.array(found, object))[:1]:
        value = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(value), value.dtype), tensor.name))


def _nearby_constant(graph, random, feeds):
    step = random.choice([3e-4, -3e-4, 2e-3, -0.03])
    _change_constant(graph, random, onnx.TensorProto.FLOAT, lambda x: np.where(x, x * (1 + step), step / 50))


def _other_constant(graph, random, feeds):
    factor = random.choice([-1, 2, 0.5, 15])
    _change_constant(graph, random, onnx.TensorProto.FLOAT, lambda x: np.where(x, x * factor, factor))


def _wider_constant(graph, random, feeds):
    shape = next(iter(feeds.values())).shape
    ones = [np.ones((1,) * (len(shape) + 1)), np.ones(shape[-1]), np.ones((shape[-2], 1))][random.integers(3)]
    ones.flat[1:] = random.choice([1, 1.5])
    _change_constant(graph, random, onnx.TensorProto.FLOAT, lambda x: x * ones if x.size == 1 else x)


def _other_integers(graph, random, feeds):
    data_type = random.choice([onnx.TensorProto.INT64] * 3 + [onnx.TensorProto.UINT8, onnx.TensorProto.INT8])
    changes = [lambda x: x.astype(int) - 1, lambda x: x.astype(int) + 1, np.flip]
    _change_constant(graph, random, data_type, changes[random.integers(3)])


def _other_axis(graph, random, feeds):
    found = [x for node in graph.node for x in node.attribute if x.name in ("axis", "perm", "keepdims")]
    for attribute in random.permutation(np.array(found, object))[:1]:
        if attribute.ints:
            attribute.ints[:] = random.permutation(attribute.ints).tolist()
        else:
            attribute.i = 1 - attribute.i if attribute.name == "keepdims" else attribute.i - 1


def _other_weight_axis(graph, random, feeds):
    found = [x for x in graph.initializer if x.data_type == onnx.TensorProto.FLOAT and len(x.dims) in (1, 3)]
    for tensor in random.permutation(np.array(found, object))[:1]:
        shapes = [(6,), (6, 1), (1, 1, 1, 1, 1)] if len(tensor.dims) == 3 else [(4, 1), (1,), (2, 1, 1)]
        value = random.standard_normal(shapes[random.integers(3)]).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


def _swapped_operands(graph, random, feeds):
    found = [x for x in graph.node if x.op_type in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Concat")]
    for node in random.permutation(np.array(found, object))[:1]:
        node.input[:] = list(node.input)[::-1]


def _other_operand(graph, random, feeds):
    """One of several readers of an input reads another."""
    name = next(iter(feeds))
    found = [node for node in graph.node if name in node.input]
    if len(found) > 1:
        node = found[random.integers(len(found))]
        node.input[list(node.input).index(name)] = "stranger"
        feeds["stranger"] = hard_floats(random, feeds[name].shape)


def _inner_output(graph, random, feeds):
    graph.output.add(name=graph.node[random.integers(len(graph.node) - 1)].output[0])


_MUTATIONS = (
    *(_nearby_constant, _nearby_constant, _other_constant, _other_constant, _wider_constant, _other_integers),
    *(_other_axis, _other_weight_axis, _swapped_operands, _other_operand, _inner_output),
)
