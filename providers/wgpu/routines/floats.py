"""Float32 functions in WGSL, for where the built-in is missing, loose, or undefined on part of its range.

Shader compilers may assume that no value is NaN or infinite, so those are told by their bits.
A blank line separates one routine from the next.
"""

SOURCE = """
// A constant expression may not be NaN or infinite; the result of a call may.
fn float_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn float_magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn float_is_nan(x: f32) -> bool { return float_magnitude(x) > 0x7f800000u; }

fn float_is_inf(x: f32) -> bool { return float_magnitude(x) == 0x7f800000u; }

fn float_is_finite(x: f32) -> bool { return float_magnitude(x) < 0x7f800000u; }

fn float_ordered(a: f32, b: f32) -> bool {
  return max(float_magnitude(a), float_magnitude(b)) <= 0x7f800000u;
}

fn float_nan() -> f32 { return float_bits(0x7fc00000u); }

fn float_inf() -> f32 { return float_bits(0x7f800000u); }

fn float_with_sign(x: f32, of_value: f32) -> f32 {
  return select(abs(x), -abs(x), bitcast<i32>(of_value) < 0);
}

fn float_keep_nan(result: f32, x: f32) -> f32 { return select(result, x, float_is_nan(x)); }

fn float_equal(a: f32, b: f32) -> bool { return (a == b) & float_ordered(a, b); }

fn float_less(a: f32, b: f32) -> bool { return (a < b) & float_ordered(a, b); }

fn float_less_equal(a: f32, b: f32) -> bool { return (a <= b) & float_ordered(a, b); }

fn float_order(x: f32) -> u32 {
  let size = min(float_magnitude(x), 0x7f800001u);
  return select(0x80000000u + size, 0x80000000u - size, bitcast<i32>(x) < 0 && !float_is_nan(x));
}

fn float_max(a: f32, b: f32) -> f32 { return select(float_nan(), max(a, b), float_ordered(a, b)); }

fn float_min(a: f32, b: f32) -> f32 { return select(float_nan(), min(a, b), float_ordered(a, b)); }

// A bound that is NaN is no bound, and crossed bounds give the upper one.
fn float_clip(x: f32, low: f32, high: f32) -> f32 {
  let raised = select(max(x, low), x, float_is_nan(low));
  return float_keep_nan(select(min(raised, high), raised, float_is_nan(high)), x);
}

fn float_relu(x: f32) -> f32 { return float_keep_nan(max(x, 0.0), x); }

fn float_sign(x: f32) -> f32 { return float_keep_nan(sign(x), x); }

fn float_sqrt(x: f32) -> f32 { return select(sqrt(x), float_nan(), x < 0.0); }

fn float_exp(x: f32) -> f32 {
  return float_keep_nan(select(exp(max(x, -104.0)), float_inf(), x > 88.72283), x);
}

fn float_expm1(x: f32) -> f32 {
  let tail = 0.0083333333 + x * (0.0013888889 + x * (0.0001984127 + x * 0.0000248016));
  let series = x + x * x * (0.5 + x * (0.16666667 + x * (0.041666667 + x * tail)));
  return select(float_exp(x) - 1.0, series, float_less(abs(x), 0.5));
}

// ln((1 + s) / (1 - s)) for |s| < 0.18.
fn float_log_ratio(s: f32) -> f32 {
  let z = s * s;
  return s * (2.0 + z * (0.66666667 + z * (0.4 + z * (0.28571429 + z * 0.22222222))));
}

// (e, l) with |x| = 2^e * exp(l) and |l| < 0.35. The built-in logarithm is only absolutely accurate near 1.
fn float_log_parts(x: f32) -> vec2<f32> {
  let tiny = float_magnitude(x) < 0x00800000u;
  let bits = select(float_magnitude(x), bitcast<u32>(f32(float_magnitude(x))), tiny);
  let e = (i32(bits) - 0x3f3504f3) >> 23u;
  let m = bitcast<f32>(i32(bits) - (e << 23u));
  return vec2(f32(e - select(0, 149, tiny)), float_log_ratio((m - 1.0) / (m + 1.0)));
}

fn float_log(x: f32) -> f32 {
  let parts = float_log_parts(x);
  let positive = select(x, parts.x * 0.69314718 + parts.y, float_is_finite(x));
  let real = select(positive, float_nan(), bitcast<i32>(x) < 0);
  return select(real, float_bits(0xff800000u), float_magnitude(x) == 0u);
}

fn float_log1p(x: f32) -> f32 {
  return select(float_log(1.0 + x), float_log_ratio(x / (2.0 + x)), float_less(abs(x), 0.29));
}

fn float_sigmoid(x: f32) -> f32 {
  let e = exp(max(-abs(x), -104.0));
  return float_keep_nan(select(1.0, e, x < 0.0) / (1.0 + e), x);
}

fn float_softplus(x: f32) -> f32 { return float_relu(x) + float_log1p(float_exp(-abs(x))); }

// Many GPUs compute the built-in from two exponentials, which overflow.
fn float_tanh(x: f32) -> f32 {
  let a = min(abs(x), 10.0);
  let z = a * a;
  let tail = -0.0537397155 + z * (0.0206390887 - z * 0.00570498872);
  let series = a + a * z * (-0.333332819 + z * (0.133314422 + z * tail));
  let result = select(1.0 - 2.0 / (exp(2.0 * a) + 1.0), series, a < 0.625);
  return float_keep_nan(float_with_sign(result, x), x);
}

fn float_sinh(x: f32) -> f32 {
  let t = float_expm1(abs(x));
  let root = float_exp(0.5 * abs(x));
  return float_with_sign(select(0.5 * root * root, 0.5 * (t + t / (t + 1.0)), float_less(abs(x), 20.0)), x);
}

fn float_cosh(x: f32) -> f32 {
  let root = float_exp(0.5 * abs(x));
  return 0.5 * root * root + 0.5 * float_exp(-abs(x));
}

fn float_asinh(x: f32) -> f32 {
  let a = abs(x);
  let near = float_log1p(a + a * a / (1.0 + sqrt(1.0 + a * a)));
  return float_with_sign(select(float_log(a) + 0.69314718, near, float_less(a, 4096.0)), x);
}

fn float_acosh(x: f32) -> f32 {
  let t = x - 1.0;
  let near = select(float_log1p(t + sqrt(t * (t + 2.0))), float_nan(), x < 1.0);
  return select(float_log(x) + 0.69314718, near, float_less(x, 4096.0));
}

fn float_atanh(x: f32) -> f32 { return 0.5 * (float_log1p(x) - float_log1p(-x)); }

// A rational minimax fit. Beyond it the answer is exactly 1, so that GELU of a large negative value is 0.
fn float_erf(x: f32) -> f32 {
  let z = x * x;
  let p = 1.12837914 + z * (0.185208322 + z * (0.0509556951 + z * (0.00340829101 + z * 0.000229050659)));
  let tail = 0.0140704702 + z * (0.00101796253 + z * (0.0000235479665 - z * 1.1791603e-7));
  let q = 1.0 + z * (0.497469251 + z * (0.110985052 + z * tail));
  return float_keep_nan(select(sign(x), clamp(x * p / q, -1.0, 1.0), z < 14.7), x);
}

// The normal distribution's mass beyond |x|, from a minimax fit of its logarithm. 1 + erf would cancel.
fn float_normal_tail(x: f32) -> f32 {
  let t = min(abs(x), 10.0);
  let high = -0.0002078075 + t * (-0.00015487373 + t * (3.2446842e-5 - t * 2.2323313e-6));
  let power = t * (-1.1511065 + t * (-0.4591938 + t * (-0.05254832 + t * (0.0071483594 + t * high))));
  return select(0.5 * exp2(power), 0.0, t == 10.0);
}

fn float_gelu(x: f32) -> f32 {
  let tail = float_normal_tail(x);
  return x * select(1.0 - tail, tail, x < 0.0);
}

fn float_gelu_tanh(x: f32) -> f32 { return x * float_sigmoid(x * (1.59576912 + 0.0713548163 * x * x)); }

// (sin, cos). The built-ins promise only 11 bits, and only within [-pi, pi]. The angle is reduced by
// multiplying it with 96 bits of 2/pi in integers, which no compiler may reorder.
fn float_sin_cos(x: f32) -> vec2<f32> {
  if !float_is_finite(x) { return vec2(float_nan()); }
  var r = abs(x);
  var quadrant = 0u;
  if r > 0.785 {
    var table = array<u32, 8>(
      0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
    let first = (float_magnitude(x) >> 23u) - 120u;
    let at = first / 32u;
    let window = (vec3(table[at], table[at + 1u], table[at + 2u]) << vec3(first % 32u))
      | ((vec3(table[at + 1u], table[at + 2u], table[at + 3u]) >> vec3(1u)) >> vec3(31u - first % 32u));
    let m = (float_magnitude(x) & 0x7fffffu) | 0x800000u;
    let turns = long_add(long_product(m, window.y), vec2(long_product(m, window.z).y, m * window.x));
    quadrant = (turns.y + 0x20000000u) >> 30u;
    r = float_from_long(vec2(turns.x, turns.y - (quadrant << 30u))) * 3.40612158e-19;
  }
  let z = r * r;
  let s = r + r * z * (-0.166666546 + z * (0.00833216087 - z * 0.000195152959));
  let c = 1.0 + z * (-0.5 + z * (0.0416666457 + z * (-0.00138873163 + z * 0.0000244331571)));
  let turned = select(vec2(s, c), vec2(c, -s), (quadrant & 1u) != 0u);
  let result = select(turned, -turned, (quadrant & 2u) != 0u);
  return vec2(select(result.x, -result.x, bitcast<i32>(x) < 0), result.y);
}

fn float_sin(x: f32) -> f32 { return float_sin_cos(x).x; }

fn float_cos(x: f32) -> f32 { return float_sin_cos(x).y; }

fn float_tan(x: f32) -> f32 {
  let both = float_sin_cos(x);
  return both.x / both.y;
}

// The angle of the point (x, y), neither of them negative. The built-ins promise only 4096 ULP.
fn float_angle(y: f32, x: f32) -> f32 {
  let steep = y > 2.41421356 * x;
  let middling = y > 0.41421356 * x;
  let t = select(select(y, y - x, middling), -x, steep) / select(select(x, y + x, middling), y, steep);
  let z = t * t;
  let series = t + t * z * (-0.333329492 + z * (0.199777106 + z * (-0.138776856 + z * 0.080537445)));
  let angle = select(select(0.0, 0.78539816, middling), 1.57079633, steep) + series;
  return select(float_nan(), angle, float_ordered(x, y));
}

fn float_atan(x: f32) -> f32 { return float_with_sign(float_angle(abs(x), 1.0), x); }

fn float_asin(x: f32) -> f32 {
  return float_with_sign(float_angle(abs(x), float_sqrt((1.0 - x) * (1.0 + x))), x);
}

fn float_acos(x: f32) -> f32 { return 2.0 * float_angle(float_sqrt(1.0 - x), float_sqrt(1.0 + x)); }

// C's pow. The built-in is undefined for x <= 0, and its error grows with the result's exponent.
fn float_pow(x: f32, y: f32) -> f32 {
  if float_magnitude(y) == 0u || bitcast<u32>(x) == 0x3f800000u { return 1.0; }
  if !float_ordered(x, y) { return float_nan(); }
  let whole = floor(y) == y;
  if x < 0.0 && !whole && float_is_finite(x) { return float_nan(); }
  var size = 1.0;
  // A driver may reorder products, so that a huge exponent overflows before it meets the logarithm of 1.
  if abs(x) == 1.0 || float_magnitude(x) == 0u || float_is_inf(x) || float_is_inf(y) {
    size = select(select(0.0, float_inf(), (abs(x) > 1.0) == (y > 0.0)), 1.0, abs(x) == 1.0);
  } else if whole && abs(y) < 32.0 {
    let n = u32(abs(y));
    size = select(1.0, abs(x), (n & 16u) != 0u);
    size *= size * select(1.0, abs(x), (n & 8u) != 0u);
    size *= size * select(1.0, abs(x), (n & 4u) != 0u);
    size *= size * select(1.0, abs(x), (n & 2u) != 0u);
    size *= size * select(1.0, abs(x), (n & 1u) != 0u);
    if y < 0.0 { size = 1.0 / size; }
  } else {
    let parts = float_log_parts(x);
    let fraction = y * parts.y * 1.44269504;
    let n = round(y * parts.x + fraction);
    let coarse = bitcast<f32>(bitcast<u32>(y) & 0xfffff000u);
    let rest = (coarse * parts.x - n) + (y - coarse) * parts.x + fraction;
    let first = i32(clamp(n, -200.0, 200.0)) / 2;
    size = ldexp(ldexp(exp2(rest), first), i32(clamp(n, -200.0, 200.0)) - first);
    if !float_less(abs(n), 200.0) { size = select(0.0, float_inf(), (abs(x) > 1.0) == (y > 0.0)); }
  }
  return select(size, float_with_sign(size, x), whole && floor(0.5 * y) != 0.5 * y);
}

// The correctly rounded quotient. The operator may be 2.5 ULP out, so that 6 / 3 floors to 1; the remainder
// of the mantissas, which is exact in integers, says by how much.
fn float_div_exact(a: f32, b: f32) -> f32 {
  let bits = vec2(bitcast<i32>(a), bitcast<i32>(b));
  let exponents = (bits >> vec2(23u)) & vec2(0xff);
  let m = (bits & vec2(0x7fffff)) | vec2(0x800000);
  let dividend = m.x << u32(m.x < m.y);
  let guess = i32(f32(dividend) / f32(m.y) * 8388608.0);
  let nearer = guess + i32(round(f32((dividend << 23u) - guess * m.y) / f32(m.y)));
  let twice = 2 * ((dividend << 23u) - nearer * m.y);
  let e = exponents.x - exponents.y + 126 - i32(m.x < m.y);
  let size = bitcast<f32>((e << 23u) + nearer + i32(twice > m.y) - i32(twice < -m.y));
  let normal = min(exponents.x, exponents.y) > 0 && max(exponents.x, exponents.y) < 255 && u32(e) < 254u;
  return select(a / b, select(size, -size, (bits.x ^ bits.y) < 0), normal);
}

// C's fmod, which is exact. The operator is a - b * trunc(a / b), which is not.
fn float_fmod(a: f32, b: f32) -> f32 {
  if !float_is_finite(a) || float_is_nan(b) || float_magnitude(b) < 0x00800000u { return float_nan(); }
  if float_magnitude(a) < float_magnitude(b) { return a; }
  let divisor = (float_magnitude(b) & 0x7fffffu) | 0x800000u;
  var rest = ((float_magnitude(a) & 0x7fffffu) | 0x800000u) % divisor;
  for (var gap = i32(float_magnitude(a) >> 23u) - i32(float_magnitude(b) >> 23u); gap > 0; gap -= 8) {
    rest = (rest << u32(min(gap, 8))) % divisor;
  }
  return float_with_sign(ldexp(f32(rest) / 8388608.0, i32(float_magnitude(b) >> 23u) - 127), a);
}

// The remainder with the divisor's sign.
fn float_mod(a: f32, b: f32) -> f32 {
  let rest = float_fmod(a, b);
  if float_magnitude(rest) == 0u { return float_with_sign(rest, b); }
  return select(rest, rest + b, (bitcast<i32>(rest) ^ bitcast<i32>(b)) < 0);
}
"""
