"""The data types and ranks that each operator takes. Validation and `op_support_limits` both read this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trivium.webnn.descriptors import DATA_TYPES, MAX_RANK, DataType


@dataclass(frozen=True)
class Limit:
    """What one operand of an operator may be."""

    data_types: tuple[DataType, ...]
    min_rank: int = 0
    max_rank: int = MAX_RANK
    like: str | None = None
    """The earlier operand whose data type this one must have."""
    optional: bool = False

    def rank(self, low: int, high: int | None = None) -> Limit:
        return replace(self, min_rank=low, max_rank=low if high is None else high)

    def at_least(self, rank: int) -> Limit:
        return self.rank(rank, MAX_RANK)

    def same_as(self, operand: str) -> Limit:
        return replace(self, like=operand)

    def option(self) -> Limit:
        return replace(self, optional=True)


_ANY = Limit(DATA_TYPES)
_FLOAT = Limit(("float32", "float16"))
_SIGNED = Limit(("float32", "float16", "int32", "int64", "int8"))
_SUMMABLE = Limit(("float32", "float16", "int32", "uint32", "int64", "uint64"))
_QUANTIZED = Limit(("int32", "uint32", "int8", "uint8"))
_INDICES = Limit(("int32", "uint32", "int64"))
_TRUTH = Limit(("uint8",))
_SAME = _FLOAT.same_as("input")
_OPTION = _SAME.option()


def _unary(limit: Limit) -> dict[str, Limit]:
    return {"input": limit, "output": limit.same_as("input")}


def _binary(limit: Limit, output: Limit | None = None) -> dict[str, Limit]:
    return {"a": limit, "b": limit.same_as("a"), "output": output or limit.same_as("a")}


def _reduction(limit: Limit) -> dict[str, Limit]:
    return {"input": limit.at_least(1), "output": limit.same_as("input")}


def _recurrent(rank: int) -> dict[str, Limit]:
    return {
        "input": _FLOAT.rank(rank),
        "weight": _SAME.rank(rank),
        "recurrent_weight": _SAME.rank(rank),
        "bias": _OPTION.rank(rank - 1),
        "recurrent_bias": _OPTION.rank(rank - 1),
    }


_CHANNELS = {"scale": _OPTION.rank(1), "bias": _OPTION.rank(1)}
_GROUPS: dict[str, dict[str, Limit]] = {
    "add sub mul div max min pow": _binary(_ANY),
    "equal not_equal greater greater_or_equal lesser lesser_or_equal": _binary(_ANY, _TRUTH),
    "logical_and logical_or logical_xor": _binary(_TRUTH),
    "logical_not": {"a": _TRUTH, "output": _TRUTH},
    "is_nan is_infinite": {"a": _FLOAT, "output": _TRUTH},
    "abs neg sign relu": _unary(_SIGNED),
    "ceil cos erf exp floor log reciprocal round_even sin sqrt tan": _unary(_FLOAT),
    "elu gelu hard_sigmoid hard_swish leaky_relu linear sigmoid softplus softsign tanh": _unary(_FLOAT),
    "clamp expand identity pad reshape reverse slice tile transpose": _unary(_ANY),
    "cast": {"input": _ANY, "output": _ANY},
    "prelu": {**_unary(_SIGNED), "slope": _SIGNED.same_as("input")},
    "softmax": _unary(_FLOAT.at_least(1)),
    "where": {
        "condition": _TRUTH,
        "true_value": _ANY,
        "false_value": _ANY.same_as("true_value"),
        "output": _ANY.same_as("true_value"),
    },
    "reduce_l1 reduce_product reduce_sum reduce_sum_square": _unary(_SUMMABLE),
    "reduce_l2 reduce_log_sum reduce_log_sum_exp reduce_mean": _unary(_FLOAT),
    "reduce_max reduce_min": _unary(_ANY),
    "arg_max arg_min": {"input": _ANY.at_least(1), "output": Limit(("int32", "int64"))},
    "cumulative_sum": _unary(_SUMMABLE.at_least(1)),
    "conv2d conv_transpose2d": {**_unary(_FLOAT.rank(4)), "filter": _SAME.rank(4), "bias": _OPTION.rank(1)},
    "average_pool2d l2_pool2d": _unary(_FLOAT.rank(4)),
    "max_pool2d": _unary(_ANY.rank(4)),
    "resample2d": _unary(Limit(("float32", "float16", "int8", "uint8")).rank(4)),
    "matmul": _binary(_FLOAT.at_least(2)),
    "gemm": {**_binary(_FLOAT.rank(2)), "c": _FLOAT.same_as("a").rank(0, 2).option()},
    "batch_normalization": {
        **_unary(_FLOAT.at_least(1)),
        "mean": _SAME.rank(1),
        "variance": _SAME.rank(1),
        **_CHANNELS,
    },
    "instance_normalization": {**_unary(_FLOAT.rank(4)), **_CHANNELS},
    "layer_normalization": {**_unary(_FLOAT), "scale": _OPTION, "bias": _OPTION},
    "concat": {"inputs": _ANY.at_least(1), "output": _ANY.at_least(1).same_as("inputs")},
    "split": {"input": _ANY.at_least(1), "outputs": _ANY.at_least(1).same_as("input")},
    "triangular": _unary(_ANY.at_least(2)),
    "gather": {**_reduction(_ANY), "indices": _INDICES},
    "gather_elements": {**_unary(_ANY.at_least(1)), "indices": _INDICES.at_least(1)},
    "gather_nd": {**_reduction(_ANY), "indices": _INDICES.at_least(1)},
    "scatter_elements": {
        **_unary(_ANY.at_least(1)),
        "indices": _INDICES.at_least(1),
        "updates": _ANY.at_least(1).same_as("input"),
    },
    "scatter_nd": {
        **_unary(_ANY.at_least(1)),
        "indices": _INDICES.at_least(1),
        "updates": _ANY.same_as("input"),
    },
    "dequantize_linear": {
        "input": _QUANTIZED,
        "scale": _FLOAT,
        "zero_point": _QUANTIZED.same_as("input"),
        "output": _FLOAT.same_as("scale"),
    },
    "quantize_linear": {
        "input": _FLOAT,
        "scale": _SAME,
        "zero_point": _QUANTIZED,
        "output": _QUANTIZED.same_as("zero_point"),
    },
    "gru": {
        **_recurrent(3),
        "initial_hidden_state": _OPTION.rank(3),
        "output0": _SAME.rank(3),
        "output1": _SAME.rank(4),
    },
    "gru_cell": {**_recurrent(2), "hidden_state": _SAME.rank(2), "output": _SAME.rank(2)},
    "lstm": {
        **_recurrent(3),
        "peephole_weight": _OPTION.rank(2),
        "initial_hidden_state": _OPTION.rank(3),
        "initial_cell_state": _OPTION.rank(3),
        "output0": _SAME.rank(3),
        "output1": _SAME.rank(3),
        "output2": _SAME.rank(4),
    },
    "lstm_cell": {
        **_recurrent(2),
        "hidden_state": _SAME.rank(2),
        "cell_state": _SAME.rank(2),
        "peephole_weight": _OPTION.rank(1),
        "output0": _SAME.rank(2),
        "output1": _SAME.rank(2),
    },
}

LIMITS: Mapping[str, Mapping[str, Limit]] = dict(
    sorted((operator, limits) for group, limits in _GROUPS.items() for operator in group.split())
)
"""By operator and operand. The names of results start with `output`."""
