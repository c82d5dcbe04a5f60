"""The scalar functions of the kernel compiler: what each means for each dtype, as WGSL text.

Results are onnxruntime's, NaN and infinities included, except that subnormal float32 values may count as
zero. A function that is absent for a dtype raises `UnsupportedError`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trivium.graph.errors import UnsupportedError
from trivium.providers.wgpu import storage
from trivium.providers.wgpu.routines import LANES, prelude

__all__ = ["FUNCTIONS", "apply", "cast", "loops", "prelude", "result_type"]

_WORDS = "int uint"
_LONGS = "long ulong"
_INTEGERS = f"{_WORDS} {_LONGS}"
_FLOAT_ROUTINES = (
    "sqrt exp expm1 log log1p sigmoid softplus tanh erf gelu gelu_tanh sin cos tan asin acos atan "
    "sinh cosh asinh acosh atanh is_nan is_inf"
)

# By function, then by families. In a template `@` is the family's name. Each argument appears once.
_TABLE: dict[str, dict[str, str]] = {
    "add": {f"float {_WORDS}": "({0} + {1})", _LONGS: "long_add({0}, {1})"},
    "sub": {f"float {_WORDS}": "({0} - {1})", _LONGS: "long_sub({0}, {1})"},
    "mul": {f"float {_WORDS}": "({0} * {1})", _LONGS: "long_mul({0}, {1})"},
    "div": {
        "float": "({0} / {1})",
        f"{_WORDS} long": "@_div({0}, {1})",
        "ulong": "ulong_divide({0}, {1}).xy",
    },
    "div_exact": {"float": "float_div_exact({0}, {1})"},
    "mod": {f"float {_WORDS} long": "@_mod({0}, {1})", "ulong": "ulong_divide({0}, {1}).zw"},
    "fmod": {
        "float int long": "@_fmod({0}, {1})",
        "uint": "uint_mod({0}, {1})",
        "ulong": "ulong_divide({0}, {1}).zw",
    },
    "pow": {f"float {_INTEGERS}": "@_pow({0}, {1})"},
    "max": {f"float {_LONGS}": "@_max({0}, {1})", _WORDS: "max({0}, {1})", "bool": "({0} | {1})"},
    "min": {f"float {_LONGS}": "@_min({0}, {1})", _WORDS: "min({0}, {1})", "bool": "({0} & {1})"},
    "clip": {
        "float": "float_clip({0}, {1}, {2})",
        _WORDS: "min(max({0}, {1}), {2})",
        _LONGS: "@_min(@_max({0}, {1}), {2})",
    },
    "neg": {"float int": "(-{0})", "long": "long_neg({0})"},
    "abs": {"float int": "abs({0})", "long": "long_abs({0})", "uint ulong": "{0}"},
    "sign": {f"float uint {_LONGS}": "@_sign({0})", "int": "sign({0})"},
    "relu": {"float int long": "@_relu({0})"},
    "reciprocal": {"float": "(1.0 / {0})"},
    "rsqrt": {"float": "inverseSqrt({0})"},
    **{name: {"float": f"{name}({{0}})", _INTEGERS: "{0}"} for name in ("floor", "ceil", "round", "trunc")},
    **{name: {"float": f"float_{name}({{0}})"} for name in _FLOAT_ROUTINES.split()},
    "equal": {"float": "float_equal({0}, {1})", f"{_WORDS} bool": "({0} == {1})", _LONGS: "all({0} == {1})"},
    "not_equal": {
        "float": "(!float_equal({0}, {1}))",
        f"{_WORDS} bool": "({0} != {1})",
        _LONGS: "any({0} != {1})",
    },
    # A bare `a < b` followed by `c > d` would parse as a template list, were it not for the parentheses.
    "less": {f"float {_LONGS}": "@_less({0}, {1})", _WORDS: "({0} < {1})"},
    "greater": {f"float {_LONGS}": "@_less({1}, {0})", _WORDS: "({0} > {1})"},
    "less_equal": {"float": "@_less_equal({0}, {1})", _WORDS: "({0} <= {1})", _LONGS: "(!@_less({1}, {0}))"},
    "greater_equal": {
        "float": "@_less_equal({1}, {0})",
        _WORDS: "({0} >= {1})",
        _LONGS: "(!@_less({0}, {1}))",
    },
    "and": {f"bool {_INTEGERS}": "({0} & {1})"},
    "or": {f"bool {_INTEGERS}": "({0} | {1})"},
    "xor": {"bool": "({0} != {1})", _INTEGERS: "({0} ^ {1})"},
    "not": {"bool": "(!{0})", _INTEGERS: "(~{0})"},
    "shift_left": {_WORDS: "@_shift_left({0}, {1})", _LONGS: "long_shift_left({0}, {1})"},
    "shift_right": {_INTEGERS: "@_shift_right({0}, {1})"},
    "where": {f"float bool double {_INTEGERS}": "select({2}, {1}, {0})"},
    "order": {
        "float": "float_order({0})",
        "int": "(bitcast<u32>({0}) ^ 0x80000000u)",
        "uint": "{0}",
        "bool": "u32({0})",
    },
    "nearest_int32": {
        "int": "{0}",
        "uint": "i32(min({0}, 0x7fffffffu))",
        "long": "int_nearest_long({0})",
        "ulong": "i32(ulong_min({0}, vec2(0x7fffffffu, 0u)).x)",
    },
}
FUNCTIONS: dict[str, dict[str, str]] = {
    function: {kind: text.replace("@", kind) for kinds, text in forms.items() for kind in kinds.split()}
    for function, forms in _TABLE.items()
}
"""Templates by function and family. `mod` has the divisor's sign and `fmod` the dividend's; `div_exact` is
correctly rounded; `where` takes the condition first. Two are for scalars only: `nearest_int32`, for indices,
and `order` a uint32 that sorts as its argument does, with NaN highest."""

_PREDICATES = {"equal", "not_equal", "less", "greater", "less_equal", "greater_equal", "is_nan", "is_inf"}
_OVERFLOWING = {"add", "sub", "mul", "div", "pow", "neg", "abs", "not", "shift_left"}
_ROUTINE = re.compile(r"\b((?:float|u?int)_\w+)\(")

_CASTS = {
    "float": {"int": "int_from_float({0})", "uint": "uint_from_float({0})"}
    | {"long": "long_from_float({0})", "ulong": "ulong_from_float({0})"},
    "int": dict.fromkeys(("long", "ulong"), "long_from_int({0})"),
    "uint": dict.fromkeys(("long", "ulong"), "long_from_uint({0})"),
    "bool": dict.fromkeys(("long", "ulong"), "long_from_uint(u32({0}))"),
    **{
        kind: {"float": f"float_from_{kind}({{0}})", "bool": "(!long_is_zero({0}))"}
        | {"int": "bitcast<i32>(({0}).x)", "uint": "({0}).x", "long": "{0}", "ulong": "{0}"}
        for kind in ("long", "ulong")
    },
}


def result_type(function: str, dtypes: Sequence[DTypeLike]) -> np.dtype[Any]:
    """The dtype of `apply`'s result. All arguments but `where`'s condition are of one family."""
    _template(function, dtypes[-1])
    if function in _PREDICATES:
        return np.dtype(bool)
    return np.dtype({"nearest_int32": np.int32, "order": np.uint32}.get(function, dtypes[-1]))


def apply(function: str, dtypes: Sequence[DTypeLike], arguments: Sequence[str], width: int = 1) -> str:
    """An expression for the function. With `width` 4 every argument is a `vec4`, so none is of 64 bits.

    Beside `FUNCTIONS` there are `encode`, the stored bits of a value, and `decode`, the value of its second
    argument's dtype that has those bits.
    """
    if function in ("encode", "decode"):
        return (storage.encode if function == "encode" else storage.decode)(dtypes[-1], arguments[0])
    text = _widen(_template(function, dtypes[-1]), width).format(*arguments)
    return storage.wrap(dtypes[0], text) if function in _OVERFLOWING else text


def loops(function: str, dtype: DTypeLike) -> bool:
    """Whether the function's WGSL has a loop."""
    return "for (" in prelude(_template(function, dtype))


def cast(value: str, source: DTypeLike, target: DTypeLike, width: int = 1) -> str:
    """ONNX's `Cast`, without saturation: floats round to nearest even, and integers truncate and wrap."""
    name, origin, goal = np.dtype(target).name, storage.family(source), storage.family(target)
    if "double" in (origin, goal) and origin != goal:
        raise UnsupportedError("WGSL has no float64 arithmetic")
    if origin == "float" and goal == "uint" and name != "uint32":
        return cast(cast(value, source, np.int32, width), np.int32, target, width)
    register = storage.register(target) if width == 1 else f"vec{width}<{storage.register(target)}>"
    if origin == goal:
        template = "{0}"
    elif (origin, goal) == ("float", "bool"):
        template = f"{register}(float_magnitude({{0}}))"
    elif {origin, goal} == {"int", "uint"}:
        template = f"bitcast<{register}>({{0}})"
    else:
        template = _CASTS[origin].get(goal, f"{register}({{0}})")
    text = _widen(template, width).format(value)
    if goal == "float" and name != "float32":
        return f"{name}_round{LANES if width > 1 else ''}({text})"
    return storage.wrap(target, text)


def _template(function: str, dtype: DTypeLike) -> str:
    forms, kind = FUNCTIONS[function], storage.family(dtype)
    if kind in forms:
        return forms[kind]
    if kind == "double":
        raise UnsupportedError("WGSL has no float64 arithmetic")
    raise UnsupportedError(f"there is no exact {function} of {np.dtype(dtype).name} in WGSL")


def _widen(template: str, width: int) -> str:
    return template if width == 1 else _ROUTINE.sub(rf"\1{LANES}(", template)
