"""Type rules where onnx has none: onnxruntime's own operators, and a few standard ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from trivium.graph.model import Dimension, Operation, ValueType
from trivium.graph.onnx.types import UNKNOWN, type_proto, value_type
from trivium.graph.passes.shapes import broadcast

_FLOAT, _INT32, _INT64 = np.dtype("float32"), np.dtype("int32"), np.dtype("int64")
_Shape = tuple[Dimension, ...] | None


@dataclass(frozen=True)
class _Call:
    inputs: Sequence[ValueType | None]
    attributes: Mapping[str, Any]
    constants: Sequence[np.ndarray | None]

    def __getitem__(self, position: int) -> ValueType:
        return (self.inputs[position] if position < len(self.inputs) else None) or UNKNOWN

    def integer(self, name: str, default: int | None = None) -> int | None:
        value = self.attributes.get(name, default)
        return value if isinstance(value, int) and value >= 0 else None

    def known_integer(self, position: int) -> int | None:
        """An input's value, if it is one constant integer."""
        array = self.constants[position] if position < len(self.constants) else None
        return array.item() if array is not None and array.size == 1 and array.dtype.kind == "i" else None


_Rule = Callable[[_Call], Sequence[ValueType]]


def is_legacy(domain: str, op_type: str) -> bool:
    """Whether onnxruntime adds this operator to the standard domain."""
    return (domain, op_type) in _LEGACY


def infer_outputs(
    operation: Operation, inputs: Sequence[ValueType | None], constants: Mapping[str, np.ndarray]
) -> list[ValueType]:
    """A type for each output position; unknown where there is no rule."""
    rule = _RULES.get((operation.domain, operation.op_type))
    known = rule(_Call(inputs, operation.attributes, [*map(constants.get, operation.inputs)])) if rule else ()
    return [known[index] if index < len(known) else UNKNOWN for index in range(len(operation.outputs))]


def _broadcast(first: _Shape, second: _Shape) -> _Shape:
    return None if first is None or second is None else broadcast(first, second)


def _product(first: _Shape, second: _Shape) -> _Shape:
    if first is None or second is None or min(len(first), len(second)) < 2:
        return None
    return (*broadcast(first[:-2], second[:-2]), first[-2], second[-1])


def _with_last(shape: _Shape, size: Dimension) -> _Shape:
    return (*shape[:-1], size) if shape else None


def _like_first(call: _Call) -> list[ValueType]:
    return [call[0]]


def _dtype_of(position: int, count: int = 1) -> _Rule:
    return lambda call: [ValueType(call[position].dtype)] * count


def _normalization(call: _Call) -> list[ValueType]:
    return [ValueType(call[1].dtype, call[0].shape), ValueType(_FLOAT), ValueType(_FLOAT)]


def _skip_normalization(call: _Call) -> list[ValueType]:
    return [call[0], ValueType(_FLOAT), ValueType(_FLOAT), call[0]]


def _embedding(call: _Call) -> list[ValueType]:
    tokens, table = call[0].shape, call[2].shape
    embedded = ValueType(call[2].dtype, (*tokens, table[-1]) if tokens and table else None)
    return [embedded, ValueType(_INT32, tokens[:1] if tokens else None), embedded]


def _attention(dtype_position: int) -> _Rule:
    def rule(call: _Call) -> list[ValueType]:
        weights, sizes = call[1].shape, call.attributes.get("qkv_hidden_sizes")
        hidden = weights[-1] // 3 if weights and isinstance(weights[-1], int) else None
        if sizes is not None:
            hidden = (
                sizes[2]
                if isinstance(sizes, list) and len(sizes) == 3 and isinstance(sizes[2], int)
                else None
            )
        dtype = call[dtype_position].dtype
        return [ValueType(dtype, _with_last(call[0].shape, hidden)), ValueType(dtype)]

    return rule


def _multi_head_attention(call: _Call) -> list[ValueType]:
    query, value = call[0].shape, call[2].shape
    hidden = value[2] if value and len(value) == 3 else None
    shape = (*query[:2], hidden) if query and len(query) >= 3 else None
    return [ValueType(call[0].dtype, shape), *[ValueType(call[0].dtype)] * 3]


def _group_query_attention(call: _Call) -> list[ValueType]:
    query, past, total = call[0].shape, call[3].shape, call.known_integer(6)
    heads, shared = call.integer("num_heads"), call.integer("kv_num_heads")
    # Without a separate key, the first input packs the query, key and value.
    packed, head = call[1] is UNKNOWN, None
    if query and isinstance(query[-1], int) and heads and shared:
        head = query[-1] // (heads + 2 * shared * packed)
    shape = _with_last(query, head and heads and head * heads) if packed else query
    dtype = call[0].dtype if call[3].dtype is None else call[3].dtype
    cached = 0 if call[3] is UNKNOWN else past[2] if past and len(past) == 4 else None
    cache = ValueType(dtype)
    plain = dtype == call[0].dtype and not call.integer("sliding_window_cache")
    if plain and query and total is not None and isinstance(cached, int):
        cache = ValueType(dtype, (query[0], shared, max(total, cached), head))
    return [ValueType(call[0].dtype, shape), cache, cache, ValueType(call[0].dtype)]


def _gather_block_quantized(call: _Call) -> list[ValueType]:
    table, indices, axis = call[0].shape, call[1].shape, call.attributes.get("gather_axis", 0)
    bits = call.integer("bits", 4) if call[0].dtype == np.uint8 else 8
    if not table or indices is None or not bits or axis not in range(-len(table), len(table)):
        return [ValueType(call[2].dtype)]
    table = (*table[:-1], table[-1] * (8 // bits) if isinstance(table[-1], int) else None)
    axis %= len(table)
    return [ValueType(call[2].dtype, (*table[:axis], *indices, *table[axis + 1 :]))]


def _fused_matmul(call: _Call) -> list[ValueType]:
    if call.integer("transBatchA", 0) or call.integer("transBatchB", 0):
        return [ValueType(call[0].dtype)]
    first, second = (
        (*shape[:-2], shape[-1], shape[-2]) if shape and len(shape) > 1 and call.integer(flag, 0) else shape
        for shape, flag in ((call[0].shape, "transA"), (call[1].shape, "transB"))
    )
    return [ValueType(call[0].dtype, _product(first, second))]


def _quantized_lstm(call: _Call) -> list[ValueType]:
    signal, dtype, hidden = call[0].shape, call[0].dtype, call.integer("hidden_size")
    steps, batch = signal[:2] if signal and len(signal) == 3 else (None, None)
    state = (2 if call.attributes.get("direction") == "bidirectional" else 1, batch, hidden)
    return [ValueType(dtype, (steps, *state)), ValueType(dtype, state), ValueType(dtype, state)]


def _fused_convolution(call: _Call) -> list[ValueType]:
    geometry = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    try:
        attributes = {name: call.attributes[name] for name in geometry if name in call.attributes}
        node = onnx.helper.make_node("Conv", ["x", "w"], ["y"], **attributes)
        types = {"x": type_proto(call[0]), "w": type_proto(call[1])}
        inferred = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema("Conv"), node, types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, TypeError, ValueError):
        return [ValueType(call[0].dtype)]  # The engine that runs it says what is wrong.
    return [value_type(inferred["y"])]


def _global_pool(call: _Call) -> list[ValueType]:
    shape = call[0].shape
    if shape is None or len(shape) < 3:
        return [ValueType(call[0].dtype)]
    ones = (1,) * (len(shape) - 2)
    pooled = (shape[0], *ones, shape[-1]) if call.integer("channels_last", 0) else (*shape[:2], *ones)
    return [ValueType(call[0].dtype, pooled)]


def _quantize(call: _Call) -> list[ValueType]:
    return [ValueType(np.dtype("uint8") if call[2] is UNKNOWN else call[2].dtype, call[0].shape)]


def _table(domain: str, rules: Mapping[str, _Rule]) -> dict[tuple[str, str], _Rule]:
    return {(domain, op_type): rule for names, rule in rules.items() for op_type in names.split()}


_LEGACY = _table(
    "",
    {
        "Affine ImageScaler MeanVarianceNormalization ParametricSoftplus Scale": _like_first,
        "MemcpyFromHost MemcpyToHost ScaledTanh ThresholdedRelu": _like_first,
        "Crop DynamicSlice GRUUnit": _dtype_of(0),
        "GivenTensorFill": lambda call: [ValueType(_FLOAT)],
        "LayerNormalization SimplifiedLayerNormalization": _normalization,
    },
)
_STANDARD = _table(
    "",
    {
        "GreaterOrEqual LessOrEqual": lambda call: [
            ValueType(None, _broadcast(call[0].shape, call[1].shape))
        ],
        "GroupNormalization": _like_first,
    },
) | _table(
    "ai.onnx.ml",
    {"Imputer": _like_first, "Normalizer Scaler": lambda call: [ValueType(_FLOAT, call[0].shape)]},
)
_MICROSOFT = _table(
    "com.microsoft",
    {
        "BiasAdd BiasDropout BiasGelu BiasSoftmax FastGelu Gelu GroupNorm Inverse QuickGelu": _like_first,
        "MoE QMoE QLinearLeakyRelu QLinearSigmoid QLinearSoftmax RotaryEmbedding Trilu": _like_first,
        "SkipGroupNorm": lambda call: [call[0], call[0]],
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_normalization,
        "EmbedLayerNormalization": _embedding,
        "Attention": _attention(0),
        "QAttention": _attention(2),
        "MultiHeadAttention": _multi_head_attention,
        "GroupQueryAttention": _group_query_attention,
        "FusedGemm FusedMatMul TransposeMatMul": _fused_matmul,
        "MatMulBnb4 MatMulNBits": lambda call: [
            ValueType(call[0].dtype, _with_last(call[0].shape, call.integer("N")))
        ],
        "DynamicQuantizeMatMul": lambda call: [
            ValueType(call[0].dtype, _product(call[0].shape, call[1].shape))
        ],
        "MatMulIntegerToFloat": lambda call: [
            ValueType(call[2].dtype, _product(call[0].shape, call[1].shape))
        ],
        "MatMulInteger16": lambda call: [ValueType(_INT32, _product(call[0].shape, call[1].shape))],
        "QLinearAdd QLinearMul": lambda call: [
            ValueType(call[0].dtype, _broadcast(call[0].shape, call[3].shape))
        ],
        "QGemm": lambda call: [ValueType(_FLOAT if call[8] is UNKNOWN else call[8].dtype)],
        "QuantizeLinear": _quantize,
        "DequantizeLinear": lambda call: [ValueType(call[1].dtype, call[0].shape)],
        "BiasSplitGelu CDist ConvTransposeWithDynamicPads CropAndResize ExpandDims": _dtype_of(0),
        "FusedConv": _fused_convolution,
        "QLinearGlobalAveragePool": _global_pool,
        "GatherND GemmFastGelu GridSample MaxpoolWithMask NhwcConv NhwcFusedConv NhwcMaxPool Pad": _dtype_of(
            0
        ),
        "QLinearAveragePool QLinearReduceMean Range Tokenizer": _dtype_of(0),
        "AttnLSTM DecoderAttention DecoderMaskedMultiHeadAttention": _dtype_of(0, 3),
        "DynamicQuantizeLSTM": _quantized_lstm,
        "QLinearConcat QLinearWhere": _dtype_of(1),
        "GatherBlockQuantized": _gather_block_quantized,
        "QLinearConv": _dtype_of(7),
        "BeamSearch GreedySearch Sampling WhisperBeamSearch": lambda call: [ValueType(_INT32)],
        "MurmurHash3": lambda call: [
            ValueType(np.dtype("uint32") if call.integer("positive", 1) else _INT32, call[0].shape)
        ],
        "Unique": lambda call: [ValueType(call[0].dtype, (None,)), *[ValueType(_INT64, (None,))] * 2],
    },
)
_RULES = _LEGACY | _STANDARD | _MICROSOFT
