"""Conversion between float32 and the narrower float formats, in WGSL.

It is done in integers: `pack2x16float` may truncate, flush small values, and do anything with large ones.
`NAME_value` decodes, `NAME_code` rounds to nearest even and encodes, and `NAME_round` does both.
"""

from __future__ import annotations

from typing import NamedTuple


class _Format(NamedTuple):
    sign: int
    """The position of the sign bit."""
    mantissa: int
    bias: int
    largest: int
    """The code of the largest finite value."""
    overflow: int
    """The code for anything larger: infinity where there is one."""
    nan: int


_FORMATS = {
    "float16": _Format(15, 10, 15, 0x7BFF, 0x7C00, 0x7E00),
    "float8_e4m3fn": _Format(7, 3, 7, 0x7E, 0x7F, 0x7F),
    "float8_e4m3fnuz": _Format(7, 3, 8, 0x7F, 0x80, 0x80),
    "float8_e5m2": _Format(7, 2, 15, 0x7B, 0x7C, 0x7E),
    "float8_e5m2fnuz": _Format(7, 2, 16, 0x7F, 0x80, 0x80),
    "float4_e2m1fn": _Format(3, 1, 1, 0x7, 0x7, 0x8),
}
NAMES = ("bfloat16", *_FORMATS)


def _conversions(name: str, form: _Format) -> str:
    sign, drop = 1 << form.sign, 23 - form.mantissa
    rebias, steps = (127 - form.bias) << 23, 2.0 ** (form.bias - 1 + form.mantissa)
    # In these formats the code of negative zero means NaN.
    unsigned_zero = name.endswith("uz")
    has_infinity = form.largest < form.overflow < form.nan
    beyond = (
        f"select(0x7fc00000u, 0x7f800000u, size == {form.overflow:#x}u)" if has_infinity else "0x7fc00000u"
    )
    special = f"code == {sign:#x}u" if unsigned_zero else f"size > {form.largest:#x}u"
    nan = f"{form.nan:#x}u" if form.nan == sign else f"{form.nan:#x}u | negative"
    return f"""
fn {name}_value(code: u32) -> f32 {{
  let size = code & {sign - 1:#x}u;
  let small = bitcast<u32>(f32(size) * {1 / steps!r});
  let finite = select((size << {drop}u) + {rebias:#x}u, small, size < {1 << form.mantissa:#x}u);
  return bitcast<f32>(select(finite, {beyond}, {special}) | ((code & {sign:#x}u) << {31 - form.sign}u));
}}

fn {name}_code(x: f32) -> u32 {{
  let bits = float_magnitude(x);
  let normal = (bits - {rebias:#x}u + {(1 << drop - 1) - 1:#x}u + ((bits >> {drop}u) & 1u)) >> {drop}u;
  let size = select(normal, u32(round(abs(x) * {steps!r})), bits < {rebias + (1 << 23):#x}u);
  let negative = select(0u, {sign:#x}u, bitcast<i32>(x) < 0{" && size != 0u" if unsigned_zero else ""});
  return select(min(size, {form.overflow:#x}u) | negative, {nan}, float_is_nan(x));
}}
"""


SOURCE = (
    """
fn bfloat16_value(code: u32) -> f32 { return bitcast<f32>(code << 16u); }

fn bfloat16_code(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, float_is_nan(x));
}
"""
    + "".join(_conversions(name, form) for name, form in _FORMATS.items())
    + "".join(
        f"\nfn {name}_round(x: f32) -> f32 {{ return {name}_value({name}_code(x)); }}\n" for name in NAMES
    )
)
