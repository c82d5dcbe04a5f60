"""The ways to write an operator with more widely supported ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from trivium.graph import limits
from trivium.graph.builder import ModelBuilder
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.names import Names
from trivium.graph.onnx.functions import instantiate
from trivium.graph.onnx.nodes import NodeReader
from trivium.graph.onnx.tensors import TensorReader
from trivium.graph.onnx.types import element_type, type_proto
from trivium.graph.operators import bodies, find_schema

# ONNX's bodies for these overflow in an exponential, or take a variance as a difference of large squares.
_UNSTABLE_BODIES = frozenset(
    {
        "GroupNormalization",
        "LayerNormalization",
        "LogCumSumExp",
        "MeanVarianceNormalization",
        "ReduceLogSumExp",
        "Softplus",
    }
)
_MOST_PIECES = 8


class Inapplicable(Exception):
    """This form would not be equivalent for this operation."""


class Draft(ModelBuilder):
    """The operations that are to replace one, as they are written."""

    def __init__(self, model: Model, operation: Operation) -> None:
        super().__init__()
        self.prefix = f"{operation.name}/"
        self.model, self.operation = model, operation
        self.inputs, self.attributes = operation.inputs, operation.attributes
        self.opset = model.opsets[""]
        self.type = model.types[self.inputs[0]] if self.inputs and self.inputs[0] else ValueType()
        """The type of the first input."""

    def number(self, value: float) -> str:
        """A scalar of the first input's dtype."""
        require(self.type.dtype is not None and self.type.dtype.kind == "f")
        return self.constant(np.array(value, self.type.dtype))

    def integers(self, values: Sequence[int] | np.ndarray) -> str:
        return self.constant(np.array(values, np.int64))

    def optional(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def parameter(self, position: int, attribute: str) -> list[Any] | None:
        """Values that newer opsets give as an input, which must be constant, and older as an attribute."""
        if name := self.optional(position):
            require(name in self.model.constants)
            return self.model.constants[name].reshape(-1).tolist()
        return np.ravel(self.attributes[attribute]).tolist() if attribute in self.attributes else None

    @property
    def rank(self) -> int:
        require(self.type.shape is not None)
        return len(self.type.shape or ())

    def slice(self, value: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        if self.opset < 10:
            return self.add("Slice", value, starts=[start], ends=[stop], axes=[axis])
        return self.add("Slice", value, *(self.integers([each]) for each in (start, stop, axis, step)))

    def reduce(self, op_type: str, value: str, axes: Sequence[int]) -> str:
        require(axes)
        if self.opset < (13 if op_type == "ReduceSum" else 18):
            return self.add(op_type, value, axes=list(axes))
        return self.add(op_type, value, self.integers(axes))


Rule = Callable[[Draft], str | Sequence[str]]
"""Writes a form, and returns the values that stand for the operation's outputs."""


def require(condition: object) -> None:
    if not condition:
        raise Inapplicable


def rules(operation: Operation) -> Mapping[str, Rule]:
    """The forms that may apply, by name, best first."""
    return {**_RULES.get((operation.domain, operation.op_type), {}), "function": function_body}


def _padded_axes(draft: Draft) -> list[tuple[int, int, int, int]]:
    """The axis, its size, and the padding before and after, for each axis that is padded."""
    pads, rank = draft.parameter(1, "pads") or [0], draft.rank
    axes = [axis % rank for axis in draft.parameter(3, "axes") or range(rank)]
    require(min(pads) >= 0 and len(pads) == 2 * len(axes))
    padded = []
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size = (draft.type.shape or ())[axis]
        if before or after:
            require(isinstance(size, int) and size > 0 and size + before + after <= limits.MIB)
            padded.append((axis, size, before, after))
    return padded


def _sources(draft: Draft, size: int, before: int, after: int) -> np.ndarray:
    """For each position of a padded axis, the position that it copies."""
    mode: Any = draft.attributes.get("mode")
    # Engines disagree on a reflection that is longer than its axis.
    require(mode in ("edge", "wrap") or (mode == "reflect" and max(before, after) < size))
    return np.pad(np.arange(size), (before, after), mode)


def _pad_by_gather(draft: Draft) -> str:
    value = draft.inputs[0]
    for axis, size, before, after in _padded_axes(draft):
        value = draft.add("Gather", value, draft.integers(_sources(draft, size, before, after)), axis=axis)
    return value


def _pad_by_slices(draft: Draft) -> str:
    def pieces(value: str, axis: int, size: int, positions: list[int]) -> list[str]:
        if len(positions) > 1 and (np.diff(positions) == 1).all():
            return [draft.slice(value, axis, positions[0], positions[-1] + 1)]
        # Accelerators often lack a backward step, so a short border is made of single rows.
        if len(positions) > _MOST_PIECES and draft.opset >= 10 and (np.diff(positions) == -1).all():
            return [draft.slice(value, axis, positions[0], positions[-1] - 1 - size, -1)]
        require(len(positions) <= _MOST_PIECES**2)
        rows = {
            position: draft.slice(value, axis, position, position + 1) for position in sorted({*positions})
        }
        return [rows[position] for position in positions]

    value = draft.inputs[0]
    for axis, size, before, after in _padded_axes(draft):
        sources = _sources(draft, size, before, after).tolist()
        head, tail = (
            pieces(value, axis, size, part) for part in (sources[:before], sources[before + size :])
        )
        value = draft.add("Concat", *head, value, *tail, axis=axis)
    return value


def _pad_by_concat(draft: Draft) -> str:
    require(draft.attributes.get("mode", "constant") == "constant" and draft.type.is_static)
    require(draft.type.dtype != object)
    value, shape, fill = draft.inputs[0], list(draft.type.sizes), (draft.parameter(2, "value") or [0])[0]

    def border(axis: int, size: int) -> list[str]:
        type = ValueType(draft.type.dtype, (*shape[:axis], size, *shape[axis + 1 :]))
        require(type.nbytes <= limits.FOLDED_GROWTH_BYTES)
        return [draft.constant(np.full(type.sizes, fill, type.dtype))] if size else []

    for axis, _, before, after in _padded_axes(draft):
        value = draft.add("Concat", *border(axis, before), value, *border(axis, after), axis=axis)
        shape[axis] += before + after
    return value


def _pairwise(op_type: str) -> Rule:
    def rule(draft: Draft) -> str:
        require(op_type != draft.operation.op_type or len(draft.inputs) != 2)
        return functools.reduce(lambda first, second: draft.add(op_type, first, second), draft.inputs)

    return rule


def _mean(draft: Draft) -> str:
    total = functools.reduce(lambda first, second: draft.add("Add", first, second), draft.inputs)
    return draft.add("Div", total, draft.number(len(draft.inputs)))


def _gelu(draft: Draft) -> str:
    add, number, x = draft.add, draft.number, draft.inputs[0]
    if bias := draft.optional(1):
        x = add("Add", x, bias)
    if draft.operation.op_type == "FastGelu" or draft.attributes.get("approximate") == "tanh":
        inner = add("Add", add("Mul", add("Mul", x, x), number(0.044715)), number(1))
        curve = add("Tanh", add("Mul", add("Mul", x, number(math.sqrt(2 / math.pi))), inner))
    else:
        curve = add("Erf", add("Div", x, number(math.sqrt(2))))
    return add("Mul", add("Mul", x, number(0.5)), add("Add", curve, number(1)))


def softplus(draft: Draft) -> str:
    """Accurate in its lower tail too: log(1 + t) is a series in t / (2 + t), which is at most a third."""
    add, number, x = draft.add, draft.number, draft.inputs[0]
    require(draft.type.dtype != np.float64)
    t = add("Exp", add("Neg", add("Abs", x)))
    ratio = add("Div", t, add("Add", t, number(2)))
    square, series = add("Mul", ratio, ratio), number(2 / 13)
    for power in (11, 9, 7, 5, 3, 1):
        series = add("Add", add("Mul", square, series), number(2 / power))
    return add("Add", add("Relu", x), add("Mul", ratio, series))


def _mish(draft: Draft) -> str:
    return draft.add("Mul", draft.inputs[0], draft.add("Tanh", softplus(draft)))


def _hard_sigmoid(draft: Draft, alpha: float = 0.2) -> str:
    add, number = draft.add, draft.number
    scaled = add("Mul", draft.inputs[0], number(draft.attributes.get("alpha", alpha)))
    line = add("Add", scaled, number(draft.attributes.get("beta", 0.5)))
    return (
        add("Clip", line, min=0.0, max=1.0) if draft.opset < 11 else add("Clip", line, number(0), number(1))
    )


def _swish(alpha: float) -> Rule:
    def rule(draft: Draft) -> str:
        scaled = draft.add("Mul", draft.inputs[0], draft.number(draft.attributes.get("alpha", alpha)))
        return draft.add("Mul", draft.inputs[0], draft.add("Sigmoid", scaled))

    return rule


def _normalization(draft: Draft) -> str | list[str]:
    """Layer normalisation, and onnxruntime's variants that add a skip first or leave the mean in."""
    add, op_type = draft.add, draft.operation.op_type
    require(draft.type.dtype == np.float32 and not any(draft.operation.outputs[1:3]))
    total, skips, is_centred = draft.inputs[0], op_type.startswith("Skip"), "Simplified" not in op_type
    if skips:
        for term in filter(None, (draft.inputs[1], draft.optional(4 if is_centred else 3))):
            total = add("Add", total, term)
    axes = range(draft.attributes.get("axis", -1) % max(draft.rank, 1), draft.rank)
    x = add("Sub", total, draft.reduce("ReduceMean", total, axes)) if is_centred else total
    epsilon = draft.number(draft.attributes.get("epsilon", 1e-12 if skips else 1e-5))
    spread = add("Sqrt", add("Add", draft.reduce("ReduceMean", add("Mul", x, x), axes), epsilon))
    result = add("Mul", add("Div", x, spread), draft.inputs[1 + skips])
    if is_centred and (bias := draft.optional(2 + skips)):
        result = add("Add", result, bias)
    return [result, "", "", total] if skips else [result, "", ""]


def _gemm(draft: Draft) -> str:
    require(draft.rank == 2)
    first, second = (
        draft.add("Transpose", name, perm=[1, 0]) if draft.attributes.get(flag) else name
        for name, flag in zip(draft.inputs, ("transA", "transB"), strict=False)
    )

    def scaled(value: str, attribute: str) -> str:
        factor = draft.attributes.get(attribute, 1.0)
        return value if factor == 1 else draft.add("Mul", value, draft.number(factor))

    product = scaled(draft.add("MatMul", first, second), "alpha")
    if not draft.optional(2) or draft.attributes.get("beta") == 0:
        return product
    return draft.add("Add", product, scaled(draft.inputs[2], "beta"))


def _global_pool(op_type: str) -> Rule:
    return lambda draft: draft.reduce(op_type, draft.inputs[0], range(2, draft.rank))


def _reshape(draft: Draft) -> str:
    result = draft.model.types[draft.operation.outputs[0]]
    require(result.is_static and 0 not in result.sizes)
    return draft.add("Reshape", draft.inputs[0], draft.integers(result.sizes))


def _split(draft: Draft) -> list[str]:
    axis, start, parts = draft.attributes.get("axis", 0) % max(draft.rank, 1), 0, []
    for name in draft.operation.outputs:
        shape = draft.model.types[name].shape if name else None
        size = shape[axis] if shape else None
        if not isinstance(size, int):
            raise Inapplicable
        parts.append(draft.slice(draft.inputs[0], axis, start, start + size))
        start += size
    return parts


def _tile(draft: Draft) -> str:
    value = draft.inputs[0]
    for axis, count in enumerate(draft.parameter(1, "repeats") or ()):
        require(1 <= count <= _MOST_PIECES**2)
        value = draft.add("Concat", *[value] * count, axis=axis) if count > 1 else value
    return value


def _concat_nonempty(draft: Draft) -> str:
    """A decoder's first step joins an empty cache to new keys, and NPUs take no empty tensor."""
    kept = [name for name in draft.inputs if 0 not in (draft.model.types[name].shape or ())]
    require(0 < len(kept) < len(draft.inputs))
    return draft.add("Concat", *kept, **draft.attributes) if len(kept) > 1 else kept[0]


def _depth_to_space(draft: Draft) -> str:
    require(draft.type.is_static and draft.rank == 4 and 0 not in draft.type.sizes)
    (batch, channels, height, width), block = draft.type.sizes, draft.attributes["blocksize"]
    if draft.attributes.get("mode") == "CRD":
        split, order = (channels // block**2, block, block), [0, 1, 4, 2, 5, 3]
    else:
        split, order = (block, block, channels // block**2), [0, 3, 4, 1, 5, 2]
    blocks = draft.add("Reshape", draft.inputs[0], draft.integers([batch, *split, height, width]))
    shape = draft.integers([batch, channels // block**2, height * block, width * block])
    return draft.add("Reshape", draft.add("Transpose", blocks, perm=order), shape)


def _dropout(draft: Draft) -> str:
    return draft.inputs[0]


def _cast_like(draft: Draft) -> str:
    dtype = draft.model.types[draft.inputs[1]].dtype
    if dtype is None:
        raise Inapplicable
    return draft.add("Cast", draft.inputs[0], to=element_type(dtype), **draft.attributes)


def function_body(draft: Draft) -> list[str]:
    """The body with which ONNX defines the operator."""
    operation, model = draft.operation, draft.model
    version = model.opsets.get(operation.domain, 1)
    schema: Any = find_schema(operation.op_type, operation.domain, version)
    if schema is None or operation.op_type in _UNSTABLE_BODIES or operation.domain:
        raise Inapplicable
    # The bodies hold their constants in float32, and some compute in it.
    require(all(model.types[name].dtype not in (None, np.float64) for name in operation.reads))
    call = operation.to_proto()
    call.attribute.extend(
        attribute.default_value
        for name, attribute in schema.attributes.items()
        if name not in draft.attributes and attribute.default_value.name
    )
    if fitting := [each for each in schema.context_dependent_function_opset_versions if each <= version]:
        types = [type_proto(model.types.get(name, ValueType())).SerializeToString() for name in call.input]
        body = schema.get_context_dependent_function_with_opset_version(
            max(fitting), call.SerializeToString(), types
        )
    elif fitting := [each for each in schema.function_opset_versions if each <= version]:
        body = schema.get_function_with_opset_version(max(fitting))
    else:
        raise Inapplicable
    require(body)
    names = Names()
    call.output[:] = [name and names.fresh(f"{operation.name}/result") for name in operation.outputs]
    nodes = instantiate(onnx.FunctionProto.FromString(body), call, operation.name, names)
    require(not any(bodies(node.attribute) for node in nodes))
    draft.operations += NodeReader(TensorReader(), ()).operations(nodes, draft.constants)
    return list(call.output)


def _table(domain: str, forms: Mapping[str, Mapping[str, Rule]]) -> dict[tuple[str, str], Mapping[str, Rule]]:
    return {(domain, op_type): each for names, each in forms.items() for op_type in names.split()}


_RULES = _table(
    "",
    {
        "CastLike": {"cast": _cast_like},
        "Concat": {"nonempty": _concat_nonempty},
        "DepthToSpace": {"transpose": _depth_to_space},
        "Dropout": {"identity": _dropout},
        "Flatten Squeeze Unsqueeze": {"reshape": _reshape},
        "Gelu": {"arithmetic": _gelu},
        "Gemm": {"matmul": _gemm},
        "GlobalAveragePool": {"reduce": _global_pool("ReduceMean")},
        "GlobalMaxPool": {"reduce": _global_pool("ReduceMax")},
        "HardSigmoid": {"arithmetic": _hard_sigmoid},
        "HardSwish": {
            "arithmetic": lambda draft: draft.add("Mul", draft.inputs[0], _hard_sigmoid(draft, 1 / 6))
        },
        "LayerNormalization SimplifiedLayerNormalization": {"arithmetic": _normalization},
        "Max": {"pairs": _pairwise("Max")},
        "Mean": {"pairs": _mean},
        "Min": {"pairs": _pairwise("Min")},
        "Mish": {"arithmetic": _mish},
        "Neg": {"arithmetic": lambda draft: draft.add("Mul", draft.inputs[0], draft.number(-1))},
        "Pad": {"slices": _pad_by_slices, "gather": _pad_by_gather, "concat": _pad_by_concat},
        "Reciprocal": {"arithmetic": lambda draft: draft.add("Div", draft.number(1), draft.inputs[0])},
        "Softplus": {"arithmetic": softplus},
        "Split": {"slices": _split},
        "Sum": {"pairs": _pairwise("Add")},
        "Swish": {"arithmetic": _swish(1.0)},
        "Tile": {"concat": _tile},
    },
) | _table(
    "com.microsoft",
    {
        "BiasGelu FastGelu Gelu": {"arithmetic": _gelu},
        "QuickGelu": {"arithmetic": _swish(1.702)},
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": {"arithmetic": _normalization},
    },
)
