"""Finds out what devices support, by lowering a small use of every operator and asking their providers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.webnn.builder import GraphBuilder, Operand
from trivium.webnn.descriptors import DATA_TYPES, MAX_RANK, MAX_SIZE, DataType, Shape
from trivium.webnn.limits import LIMITS, Limit

_GATES = {"gru": 3, "gru_cell": 3, "lstm": 4, "lstm_cell": 4}
_SIZES = (*(2**power for power in range(10, 31)), MAX_SIZE)

_ARGUMENTS: Mapping[str, Callable[[Shape], tuple[Any, ...]]] = {
    **dict.fromkeys(("arg_max", "arg_min", "concat", "cumulative_sum", "softmax"), lambda shape: (0,)),
    **dict.fromkeys(("gru", "lstm"), lambda shape: (2, 2)),
    **dict.fromkeys(("gru_cell", "lstm_cell", "split"), lambda shape: (2,)),
    "expand": lambda shape: (shape,),
    "pad": lambda shape: (shape, shape),
    "reshape": lambda shape: ([2 ** len(shape)],),
    "slice": lambda shape: ([1] * len(shape), [1] * len(shape)),
    "tile": lambda shape: (shape,),
}
"""What follows the operands, for the operators that need more."""

_OPTIONS: Mapping[str, Mapping[str, Any]] = {
    **{operator: {"window_dimensions": (2, 1)} for operator in ("average_pool2d", "l2_pool2d", "max_pool2d")},
    "batch_normalization": {"axis": 0},
    "resample2d": {"scales": (2, 2), "mode": "linear"},
}


class _Probe(NamedTuple):
    operator: str
    data_types: tuple[DataType, ...]
    """One for each of the operator's independent operands."""
    shape: Shape


def support_limits(devices: Sequence[Device]) -> dict[str, Any]:
    """WebNN's `MLOpSupportLimits` for what at least one of the devices runs."""
    by_type, by_size, works = _survey(tuple(devices))
    operators = {operator: _operator_limits(operator, by_type[operator], works) for operator in LIMITS}
    listed = {
        name for limits in operators.values() for each in limits.values() for name in each["data_types"]
    }
    highest = max(each["rank_range"]["max"] for limits in operators.values() for each in limits.values())
    return {
        "preferred_input_layout": "nchw",
        "max_tensor_byte_length": max((4 * probe.shape[0] for probe in by_size if probe in works), default=0),
        **{role: _entry(listed, 0, highest) for role in ("input", "constant", "output")},
        **operators,
    }


@functools.lru_cache(maxsize=16)
def _survey(devices: tuple[Device, ...]) -> tuple[dict[str, list[_Probe]], list[_Probe], set[_Probe]]:
    by_type = {
        operator: [
            _Probe(operator, data_types, _usual_shape(operator))
            for data_types in itertools.product(
                *(limit.data_types for limit in _independent(operator).values())
            )
        ]
        for operator in LIMITS
    }
    by_size = [_Probe("relu", ("float32",), (size,)) for size in _SIZES]
    works = _supported(devices, [*itertools.chain(*by_type.values()), *by_size])
    bases = (next((probe for probe in probes if probe in works), None) for probes in by_type.values())
    ladders = [_at_each_rank(base) for base in bases if base]
    works |= _supported(devices, [probe for ladder in ladders for probe in (ladder[0], ladder[-1])])
    # An operator that runs at the lowest and the highest rank is taken to run at those between.
    whole = [ladder for ladder in ladders if ladder[0] in works and ladder[-1] in works]
    works |= _supported(devices, [probe for ladder in ladders if ladder not in whole for probe in ladder])
    return by_type, by_size, works.union(*whole)


def _independent(operator: str) -> dict[str, Limit]:
    """The operands whose data types can be chosen freely."""
    return {name: limit for name, limit in LIMITS[operator].items() if limit.like is None}


def _ranks(operator: str) -> range:
    first = next(iter(LIMITS[operator].values()))
    return range(first.min_rank, first.max_rank + 1)


def _usual_shape(operator: str) -> Shape:
    return (2,) * min(_ranks(operator), key=lambda rank: abs(rank - 2))


def _at_each_rank(probe: _Probe) -> list[_Probe]:
    return [probe._replace(shape=(2,) * rank) for rank in _ranks(probe.operator)]


def _supported(devices: Sequence[Device], probes: Sequence[_Probe]) -> set[_Probe]:
    """Later devices, which can be slow to import and to ask, get only what is still open."""
    works: set[_Probe] = set()
    for device in devices:
        open_probes = {str(index): probe for index, probe in enumerate(probes) if probe not in works}
        if not open_probes:
            break
        builder = GraphBuilder()
        lowered = builder._lower({name: _apply(builder, probe, name) for name, probe in open_probes.items()})
        refused = registry.provider(device.provider).support(device, lowered.model)
        works.update(
            probe
            for name, probe in open_probes.items()
            if not any(node in refused for node in lowered.origins[name].nodes)
        )
    return works


def _apply(builder: GraphBuilder, probe: _Probe, label: str) -> Operand:
    operator, shape = probe.operator, probe.shape
    chosen = dict(zip(_independent(operator), probe.data_types, strict=True))
    operands: list[Any] = [
        builder.input(f"{label} {name}", _operand_shape(operator, name, shape), chosen[limit.like or name])
        for name, limit in LIMITS[operator].items()
        if not limit.optional and not name.startswith("output")
    ]
    options = dict(_OPTIONS.get(operator, {}))
    if operator == "concat":
        operands = [operands * 2]
    elif operator == "cast":
        options["data_type"] = chosen["output"]
    elif operator.startswith("arg_"):
        options["output_data_type"] = chosen["output"]
    arguments = _ARGUMENTS[operator](shape) if operator in _ARGUMENTS else ()
    made = getattr(builder, operator)(*operands, *arguments, **options, label=label)
    return made[0] if isinstance(made, list) else made


def _operand_shape(operator: str, name: str, shape: Shape) -> Shape:
    if name in ("weight", "recurrent_weight"):
        return (1, 2 * _GATES[operator], 2)[-len(shape) :]
    if name in ("mean", "variance") or (operator, name) == ("gather", "indices"):
        return (2,)
    if name == "indices" and operator.endswith("_nd"):
        return (2, 1)
    if name in ("scale", "zero_point"):
        return (1,) * len(shape)
    return (1,) * len(shape) if operator == "expand" else shape


def _operator_limits(operator: str, probes: Sequence[_Probe], works: Collection[_Probe]) -> dict[str, Any]:
    base = next((probe for probe in probes if probe in works), None)
    if base is None:
        return {name: _entry((), 0, 0) for name in LIMITS[operator]}
    # A type is listed only if it works with every listed type of the other operands.
    listed = [[data_type] for data_type in base.data_types]
    for index, limit in enumerate(_independent(operator).values()):
        listed[index] = [
            data_type
            for data_type in limit.data_types
            if all(
                base._replace(data_types=combination) in works
                for combination in itertools.product(*listed[:index], [data_type], *listed[index + 1 :])
            )
        ]
    chosen = dict(zip(_independent(operator), listed, strict=True))
    failing = [len(probe.shape) for probe in _at_each_rank(base) if probe not in works]
    low = max((rank + 1 for rank in failing if rank < len(base.shape)), default=0)
    high = min((rank - 1 for rank in failing if rank > len(base.shape)), default=MAX_RANK)
    return {
        name: _entry(
            chosen[limit.like or name],
            max(limit.min_rank, low) if limit.max_rank == MAX_RANK else limit.min_rank,
            min(limit.max_rank, high),
        )
        for name, limit in LIMITS[operator].items()
    }


def _entry(data_types: Collection[str], low: int, high: int) -> dict[str, Any]:
    return {
        "data_types": [name for name in DATA_TYPES if name in data_types],
        "rank_range": {"min": low, "max": high},
    }
