"""How each dtype lies in a buffer and in a register, as WGSL text. None of it needs an optional feature.

A buffer holds numpy's C-ordered bytes, padded to a multiple of 4. Types narrower than a word are computed
in 32 bits. Sub-byte types take a byte each, as in `ml_dtypes`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from trivium.graph.errors import UnsupportedError
from trivium.providers.wgpu.routines import formats

Family = Literal["float", "int", "uint", "long", "ulong", "bool", "double"]
"""Dtypes of one family share a register type and their arithmetic. A double can only be moved."""

_FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("float32", *formats.NAMES), "float"),
    **dict.fromkeys(("int2", "int4", "int8", "int16", "int32"), "int"),
    **dict.fromkeys(("uint2", "uint4", "uint8", "uint16", "uint32"), "uint"),
    "int64": "long",
    "uint64": "ulong",
    "bool": "bool",
    "float64": "double",
}
_REGISTERS = {"float": "f32", "int": "i32", "uint": "u32", "bool": "bool"}


def is_storable(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).name in _FAMILIES


def family(dtype: DTypeLike) -> Family:
    if not is_storable(dtype):
        name = "string" if np.dtype(dtype).kind in "OSU" else np.dtype(dtype).name
        raise UnsupportedError(f"WGSL has no {name} type")
    return _FAMILIES[np.dtype(dtype).name]


def integer_bits(dtype: DTypeLike) -> int:
    return int(np.dtype(dtype).name.removeprefix("u").removeprefix("int"))


def register(dtype: DTypeLike) -> str:
    """The WGSL type of one value while it is computed."""
    return _REGISTERS.get(family(dtype), "vec2<u32>")


def per_word(dtype: DTypeLike) -> int:
    """How many elements share one element of the buffer's array."""
    return max(1, 4 // np.dtype(dtype).itemsize)


def array_type(dtype: DTypeLike, writable: bool = False) -> str:
    """The WGSL type of a buffer. Neighbours in one word may be stored by different threads, hence atomics."""
    if per_word(dtype) == 1:
        return f"array<{register(dtype)}>"
    return "array<atomic<u32>>" if writable else "array<u32>"


def load(dtype: DTypeLike, buffer: str, index: str, writable: bool = False) -> str:
    """An expression for one element. `writable` is as the buffer was declared; `index` is an i32 or a u32."""
    count = per_word(dtype)
    if count == 1:
        return f"{buffer}[{index}]"
    word, bits = f"{buffer}[u32({index}) / {count}u]", 32 // count
    if writable:
        word = f"atomicLoad(&{word})"
    return decode(dtype, f"extractBits({word}, u32({index}) % {count}u * {bits}u, {bits}u)")


def store(dtype: DTypeLike, buffer: str, index: str, value: str) -> str:
    """A statement that writes one element of a buffer declared writable, and leaves its neighbours alone."""
    count = per_word(dtype)
    if count == 1:
        return f"{buffer}[{index}] = {value};"
    bits = 32 // count
    return (
        f"{{ let stored_code = {encode(dtype, value)}; let stored_word = u32({index}) / {count}u; "
        f"let stored_shift = u32({index}) % {count}u * {bits}u; "
        f"atomicAnd(&{buffer}[stored_word], ~({(1 << bits) - 1:#x}u << stored_shift)); "
        f"atomicOr(&{buffer}[stored_word], stored_code << stored_shift); }}"
    )


def pack(dtype: DTypeLike, values: Sequence[str]) -> str:
    """The u32 that holds `per_word` neighbours, for a kernel in which one thread writes a whole word."""
    bits = 32 // per_word(dtype)
    parts = (f"({encode(dtype, value)} << {lane * bits}u)" for lane, value in enumerate(values))
    return f"({' | '.join(parts)})"


def decode(dtype: DTypeLike, code: str) -> str:
    """The value whose stored bits are the u32 `code`, or the vec2<u32> for a 64-bit type."""
    name = np.dtype(dtype).name
    match family(dtype):
        case "float":
            return f"float_bits({code})" if name == "float32" else f"{name}_value({code})"
        case "bool":
            return f"({code} != 0u)"
        case "int":
            return wrap(dtype, f"bitcast<i32>({code})")
        case _:
            return wrap(dtype, code)


def encode(dtype: DTypeLike, value: str) -> str:
    """The inverse of `decode`."""
    name = np.dtype(dtype).name
    match family(dtype):
        case "float":
            return f"bitcast<u32>({value})" if name == "float32" else f"{name}_code({value})"
        case "bool":
            return f"u32({value})"
        case "int" | "uint":
            return f"(bitcast<u32>({value}) & {(1 << integer_bits(dtype)) - 1:#x}u)"
        case _:
            return value


def wrap(dtype: DTypeLike, value: str) -> str:
    """Bring a 32-bit result, scalar or vector, into a narrower integer type's range, as overflow would."""
    if family(dtype) in ("int", "uint") and integer_bits(dtype) < 32:
        return f"extractBits({value}, 0u, {integer_bits(dtype)}u)"
    return value


def literal(dtype: DTypeLike, value: Any) -> str:
    """An expression of the register type. A float keeps float32 precision whatever its dtype."""
    match family(dtype):
        case "bool":
            return "true" if value else "false"
        case "int":
            return f"{int(value)}i" if int(value) >= 0 else f"i32({int(value)})"
        case "uint":
            return f"{int(value)}u"
        case "float":
            with np.errstate(over="ignore"):
                number = np.float32(value)
            bits = int(number.view(np.uint32))
            if bits and not np.finfo(np.float32).tiny <= abs(number) < np.finfo(np.float32).max:
                return f"float_bits({bits:#010x}u)"
            return f"({number!s}f)" if number < 0 else f"{number!s}f"
        case kind:
            bits = int(np.float64(value).view(np.uint64)) if kind == "double" else int(value) % 2**64
            return f"vec2<u32>({bits % 2**32}u, {bits >> 32}u)"
