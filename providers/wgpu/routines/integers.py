"""Integer functions in WGSL. A 64-bit integer is a `vec2<u32>`, low word first, on every adapter.

Division by zero gives zero, as in numpy. A blank line separates one routine from the next.
"""

SOURCE = """
fn int_div(a: i32, b: i32) -> i32 { return select(a / b, 0, b == 0); }

fn uint_div(a: u32, b: u32) -> u32 { return select(a / b, 0u, b == 0u); }

// Some drivers get the % operator wrong for negative values.
fn int_fmod(a: i32, b: i32) -> i32 { return select(a - b * (a / b), 0, b == 0); }

fn int_mod(a: i32, b: i32) -> i32 {
  let rest = int_fmod(a, b);
  return select(rest, rest + b, rest != 0 && (rest ^ b) < 0);
}

fn uint_mod(a: u32, b: u32) -> u32 { return a % b; }

fn uint_pow(a: u32, b: u32) -> u32 {
  var result = 1u;
  var base = a;
  for (var n = b; n != 0u; n >>= 1u) {
    if (n & 1u) != 0u { result *= base; }
    base *= base;
  }
  return result;
}

fn int_pow(a: i32, b: i32) -> i32 {
  return select(i32(uint_pow(u32(a), u32(b))), 0, b < 0 && a != 1 && a != -1);
}

// The shift operators take their count modulo 32.
fn uint_shift_left(a: u32, b: u32) -> u32 { return select(0u, a << b, b < 32u); }

fn uint_shift_right(a: u32, b: u32) -> u32 { return select(0u, a >> b, b < 32u); }

fn int_shift_left(a: i32, b: i32) -> i32 { return i32(uint_shift_left(u32(a), u32(b))); }

fn int_shift_right(a: i32, b: i32) -> i32 { return a >> min(u32(b), 31u); }

fn uint_sign(a: u32) -> u32 { return min(a, 1u); }

fn int_relu(a: i32) -> i32 { return max(a, 0); }

// Out of range the result is x86's, where ONNX leaves it open and GPUs differ.
fn int_from_float(x: f32) -> i32 {
  return select(i32(-2147483648), i32(x), float_magnitude(x) < 0x4f000000u);
}

fn uint_from_float(x: f32) -> u32 { return long_from_float(x).x; }

fn long_from_int(a: i32) -> vec2<u32> { return vec2(u32(a), u32(a >> 31u)); }

fn long_from_uint(a: u32) -> vec2<u32> { return vec2(a, 0u); }

fn ulong_from_float(x: f32) -> vec2<u32> {
  let e = float_magnitude(x) >> 23u;
  if e > 190u { return vec2(0u, 0x80000000u); }
  let top = vec2(0u, (float_magnitude(x) << 8u) | 0x80000000u);
  let size = ulong_shift_right(top, vec2(190u - e, 0u));
  return select(size, long_neg(size), bitcast<i32>(x) < 0);
}

fn long_from_float(x: f32) -> vec2<u32> {
  return select(vec2(0u, 0x80000000u), ulong_from_float(x), float_magnitude(x) < 0x5f000000u);
}

// The bits that do not fit in one word leave a mark in its lowest, so that there is one rounding, not two.
fn float_from_ulong(a: vec2<u32>) -> f32 {
  if a.y == 0u { return f32(a.x); }
  let zeros = countLeadingZeros(a.y);
  let top = long_shift_left(a, vec2(zeros, 0u));
  return ldexp(f32(top.y | min(top.x, 1u)), 32 - i32(zeros));
}

fn float_from_long(a: vec2<u32>) -> f32 {
  let size = float_from_ulong(long_abs(a));
  return select(size, -size, long_is_negative(a));
}

// The nearest 32-bit value, for use as an index.
fn int_nearest_long(a: vec2<u32>) -> i32 {
  return select(0x7fffffff ^ (i32(a.y) >> 31u), i32(a.x), i32(a.y) == (i32(a.x) >> 31u));
}

fn long_is_negative(a: vec2<u32>) -> bool { return i32(a.y) < 0; }

fn long_is_zero(a: vec2<u32>) -> bool { return (a.x | a.y) == 0u; }

fn long_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return vec2(a.x + b.x, a.y + b.y + u32(a.x > ~b.x)); }

fn long_sub(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn long_neg(a: vec2<u32>) -> vec2<u32> { return long_sub(vec2(0u), a); }

fn long_abs(a: vec2<u32>) -> vec2<u32> { return select(a, long_neg(a), long_is_negative(a)); }

fn long_relu(a: vec2<u32>) -> vec2<u32> { return select(a, vec2(0u), long_is_negative(a)); }

fn ulong_sign(a: vec2<u32>) -> vec2<u32> { return vec2(u32(!long_is_zero(a)), 0u); }

fn long_sign(a: vec2<u32>) -> vec2<u32> { return select(ulong_sign(a), ~vec2(0u), long_is_negative(a)); }

fn long_product(a: u32, b: u32) -> vec2<u32> {
  let inner = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let outer = (a & 0xffffu) * (b >> 16u) + (inner & 0xffffu);
  return vec2(a * b, (a >> 16u) * (b >> 16u) + (inner >> 16u) + (outer >> 16u));
}

fn long_mul(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return long_product(a.x, b.x) + vec2(0u, a.x * b.y + a.y * b.x);
}

fn ulong_less(a: vec2<u32>, b: vec2<u32>) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }

fn long_less(a: vec2<u32>, b: vec2<u32>) -> bool {
  return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y);
}

fn ulong_max(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return select(a, b, ulong_less(a, b)); }

fn ulong_min(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return select(b, a, ulong_less(a, b)); }

fn long_max(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return select(a, b, long_less(a, b)); }

fn long_min(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return select(b, a, long_less(a, b)); }

fn long_shift_left(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  if b.y != 0u || b.x > 63u { return vec2(0u); }
  if b.x > 31u { return vec2(0u, a.x << (b.x - 32u)); }
  return vec2(a.x << b.x, (a.y << b.x) | ((a.x >> 1u) >> (31u - b.x)));
}

fn ulong_shift_right(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  if b.y != 0u || b.x > 63u { return vec2(0u); }
  if b.x > 31u { return vec2(a.y >> (b.x - 32u), 0u); }
  return vec2((a.x >> b.x) | ((a.y << 1u) << (31u - b.x)), a.y >> b.x);
}

fn long_shift_right(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let fill = vec2(u32(i32(a.y) >> 31u));
  return ulong_shift_right(a ^ fill, b) ^ fill;
}

// The quotient in xy and the remainder in zw.
fn ulong_divide(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
  if long_is_zero(b) { return vec4(0u); }
  if (a.y | b.y) == 0u { return vec4(a.x / b.x, 0u, a.x % b.x, 0u); }
  var quotient = vec2(0u);
  var rest = a;
  for (var place = 63; place >= 0; place--) {
    let count = vec2(u32(place), 0u);
    if !ulong_less(ulong_shift_right(rest, count), b) {
      rest = long_sub(rest, long_shift_left(b, count));
      quotient |= long_shift_left(vec2(1u, 0u), count);
    }
  }
  return vec4(quotient, rest);
}

fn long_div(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let size = ulong_divide(long_abs(a), long_abs(b)).xy;
  return select(size, long_neg(size), long_is_negative(a ^ b));
}

fn long_fmod(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let size = ulong_divide(long_abs(a), long_abs(b)).zw;
  return select(size, long_neg(size), long_is_negative(a));
}

fn long_mod(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let rest = long_fmod(a, b);
  return select(rest, long_add(rest, b), !long_is_zero(rest) && long_is_negative(rest ^ b));
}

fn ulong_pow(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  var result = vec2(1u, 0u);
  var base = a;
  for (var n = b; !long_is_zero(n); n = ulong_shift_right(n, vec2(1u, 0u))) {
    if (n.x & 1u) != 0u { result = long_mul(result, base); }
    base = long_mul(base, base);
  }
  return result;
}

fn long_pow(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return select(ulong_pow(a, b), vec2(0u), long_is_negative(b) && any(long_abs(a) != vec2(1u, 0u)));
}
"""
