"""The chains of operators that engines fuse or simplify, written as exporters write them.

Inputs are named for their shapes, in `INPUTS`. `#2.5` is a float constant, `#[1, 2]` an int64 one, `#u128`
and `#s0` are 8-bit zero points, `@(4, 3)` is a float weight, `@+(4)` a positive one and `@s(4, 3)`
one of int8.
"""

INPUTS = {
    **dict.fromkeys(("x", "r", "z"), (2, 4, 16)),
    **dict.fromkeys(("image", "other"), (1, 16, 6, 6)),
    "matrix": (4, 16),
    "square": (2, 4, 4),
}

_CONV = "c = Conv<pads = [1, 1, 1, 1]>(image, @(16, 16, 3, 3), @(16))"
_BATCH_NORM = "BatchNormalization({}, @(16), @(16), @(16), @+(16))"
_CENTRED = "m = ReduceMean({0}, #[-1]) d = Sub({0}, m)"
_SPREAD = "p = Pow({}, #2.0) v = ReduceMean(p, #[-1]) e = Add(v, #1e-5) s = Sqrt(e)"
_SCORES = "t = Transpose<perm = [0, 2, 1]>(r) d = MatMul(x, t)"
_HEADS = " ".join(
    f"{n}0 = MatMul(n, @(16, 16)) {n}1 = Add({n}0, @(16)) {n}2 = Reshape({n}1, #[0, 0, 2, 8]) "
    f"{n} = Transpose<perm = {order}>({n}2)"
    for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
)


def _pair(source, result, scale=0.05, zero="u128"):
    return (
        f"{result}_codes = QuantizeLinear({source}, #{scale}, #{zero}) "
        f"{result} = DequantizeLinear({result}_codes, #{scale}, #{zero})"
    )


PATTERNS = {
    "gelu": "d = Div(x, #1.4142135) e = Erf(d) a = Add(e, #1.0) m = Mul(x, a) y = Mul(m, #0.5)",
    "gelu_halved_first": "h = Mul(x, #0.5) d = Mul(x, #0.70710678) e = Erf(d) a = Add(e, #1.0) y = Mul(h, a)",
    "gelu_tanh": "p = Pow(x, #3.0) a = Mul(p, #0.044715) b = Add(x, a) c = Mul(b, #0.79788456) t = Tanh(c) "
    "o = Add(t, #1.0) h = Mul(x, #0.5) y = Mul(h, o)",
    "bias_gelu": "m = MatMul(x, @(16, 16)) b = Add(m, @(16)) y = Gelu(b)",
    "swish": "s = Sigmoid(x) y = Mul(x, s)",
    "quick_gelu": "m = Mul(x, #1.702) s = Sigmoid(m) y = Mul(x, s)",
    "swish_divided": "n = Neg(x) e = Exp(n) a = Add(e, #1.0) y = Div(x, a)",
    "gated": "s = Sigmoid(x) g = Mul(x, s) y = Mul(g, r)",
    "hard_swish": "a = Add(x, #3.0) c = Clip(a, #0.0, #6.0) m = Mul(x, c) y = Div(m, #6.0)",
    "hard_sigmoid": "a = Add(x, #3.0) b = Relu(a) c = Min(b, #6.0) y = Mul(c, #0.16666667)",
    "mish": "s = Softplus(x) t = Tanh(s) y = Mul(x, t)",
    "softplus": "e = Exp(x) a = Add(e, #1.0) y = Log(a)",
    "softsign": "a = Abs(x) b = Add(a, #1.0) y = Div(x, b)",
    "log_softplus": "s = Softplus(x) y = Log(s)",
    "log_sigmoid": "s = Sigmoid(x) y = Log(s)",
    "log_softmax": "s = Softmax(x) y = Log(s)",
    "leaky": "m = Mul(x, #0.1) y = Max(x, m)",
    "prelu": "p = Relu(x) n = Neg(x) q = Relu(n) m = Mul(q, #-0.25) y = Add(p, m)",
    "clamp": "a = Max(x, #-1.0) y = Min(a, #2.0)",
    "relu_clip": "a = Relu(x) y = Clip(a, #-1.0, #6.0)",
    "softmax": "m = ReduceMax(x, #[-1]) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, #[-1]) y = Div(e, s)",
    "layer_norm": f"{_CENTRED.format('x')} {_SPREAD.format('d')} n = Div(d, s) g = Mul(n, @(16)) "
    "y = Add(g, @(16))",
    "rms_norm": f"{_SPREAD.format('x')} n = Div(x, s) y = Mul(n, @(16))",
    "rms_norm_inverted": f"{_SPREAD.format('x')} i = Div(#1.0, s) n = Mul(x, i) y = Mul(@(16), n)",
    "skip_norm": "b = Add(x, @(16)) s = Add(b, r) y = LayerNormalization(s, @(16), @(16))",
    "group_norm": "g = Reshape(image, #[0, 4, -1]) n = InstanceNormalization(g, @(4), @(4)) "
    "b = Reshape(n, #[1, 16, 6, 6]) m = Mul(b, @(16, 1, 1)) y = Add(m, @(16, 1, 1))",
    "unit_length": "n = ReduceL2(x, #[-1]) c = Max(n, #1e-12) y = Div(x, c)",
    "unit_length_summed": "p = Pow(x, #2.0) s = ReduceSum(p, #[-1]) a = Add(s, #1e-12) n = Sqrt(a) "
    "y = Div(x, n)",
    "unit_length_floored": "p = Pow(x, #2.0) s = ReduceSum(p, #[-1]) a = Max(s, #1e-12) n = Sqrt(a) "
    "y = Div(x, n)",
    "attention": f"{_SCORES} s = Div(d, #4.0) a = Add(s, square) p = Softmax<axis = -1>(a) y = MatMul(p, z)",
    "masked_attention": f"{_SCORES} s = Mul(d, #0.25) k = Greater(square, #0.0) a = Where(k, s, #-1e9) "
    "p = Softmax<axis = -1>(a) y = MatMul(p, z)",
    "heads": f"n = LayerNormalization(x, @(16), @(16)) {_HEADS} d = MatMul(q, k) s = Div(d, #2.828427) "
    "p = Softmax<axis = 3>(s) o = MatMul(p, v) t = Transpose<perm = [0, 2, 1, 3]>(o) "
    "y = Reshape(t, #[0, 0, 16])",
    "rotary": "a = Slice(x, #[0], #[8], #[-1]) b = Slice(x, #[8], #[16], #[-1]) n = Neg(b) "
    "t = Concat<axis = -1>(n, a) c = Mul(x, @(4, 16)) s = Mul(t, @(4, 16)) y = Add(c, s)",
    "dense": "m = MatMul(matrix, @(16, 4)) a = Add(m, @(4)) y = Relu(a)",
    "dense_scaled": "s = Mul(x, #0.3) m = MatMul(s, @(16, 4)) y = Div(m, #3.0)",
    "dense_by_channel": "m = MatMul(x, @(16, 4)) s = Mul(m, @(4)) y = Add(s, @(4))",
    "dense_norm": f"m = MatMul(matrix, @(16, 16)) y = {_BATCH_NORM.format('m')}",
    "gemm_sum": "t = Transpose(matrix) g = Gemm<transA = 1, alpha = 0.5>(t, @(16, 16)) y = Sum(g, matrix)",
    "transposed_product": "t = Transpose<perm = [0, 2, 1]>(square) y = MatMul(t, square)",
    "conv_norm": f"{_CONV} n = {_BATCH_NORM.format('c')} y = Relu(n)",
    "conv_affine": f"{_CONV} m = Mul(c, @(16, 1, 1)) a = Add(m, @(16, 1, 1)) y = Clip(a, #0.0, #6.0)",
    "conv_residual": f"{_CONV} a = Add(c, other) y = LeakyRelu<alpha = 0.1>(a)",
    "conv_softplus": f"{_CONV} s = Softplus(c) y = Log(s)",
    "conv_gate": f"{_CONV} g = HardSigmoid(c) y = Mul(c, g)",
    "conv_floor": "c = Conv(image, @(16, 16, 1, 1)) h = Round(c) d = Div(h, #7.0) y = Floor(d)",
    "affine_conv": "m = Mul(image, @(16, 1, 1)) a = Sub(m, #0.5) "
    "y = Conv<pads = [1, 1, 1, 1]>(a, @(4, 16, 3, 3))",
    "depthwise": "c = Conv(image, @(16, 16, 1, 1)) a = Relu(c) "
    "y = Conv<group = 16, pads = [1, 1, 1, 1]>(a, @(16, 1, 3, 3))",
    "pad_conv": "p = Pad(image, #[0, 0, 1, 1, 0, 0, 1, 1], #0.0) y = Conv(p, @(4, 16, 3, 3))",
    "pad_max_pool": "p = Pad(image, #[0, 0, 1, 1, 0, 0, 1, 1], #0.0) y = MaxPool<kernel_shape = [3, 3]>(p)",
    "pad_average": "p = Pad(image, #[0, 0, 1, 1, 0, 0, 1, 1], #0.0) "
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 0, 0, 1]>(p)",
    "scaled_pool": "m = Mul(image, #-2.0) p = MaxPool<kernel_shape = [2, 2]>(m) y = Mul(p, #0.5)",
    "mean_pool": "a = ReduceMean(image, #[2]) y = ReduceMean(a, #[3])",
    "shuffle": "g = Reshape(image, #[1, 4, 4, 6, 6]) t = Transpose<perm = [0, 2, 1, 3, 4]>(g) "
    "y = Reshape(t, #[1, 16, 6, 6])",
    "pixel_shuffle": "g = Reshape(image, #[1, 4, 2, 2, 6, 6]) t = Transpose<perm = [0, 1, 4, 2, 5, 3]>(g) "
    "y = Reshape(t, #[1, 4, 12, 12])",
    "transposes": "t = Transpose<perm = [0, 2, 1]>(square) s = Softmax<axis = 1>(t) a = Add(s, @(4)) "
    "y = Transpose<perm = [0, 2, 1]>(a)",
    "transposed_reduction": "t = Transpose<perm = [2, 0, 1]>(x) y = ReduceMax<keepdims = 0>(t, #[1])",
    "slices": "a = Slice(x, #[0], #[8], #[2], #[1]) b = Slice(x, #[8], #[16], #[2], #[1]) "
    "y = Concat<axis = 2>(a, b)",
    "gathers": "a = Gather<axis = 1>(x, #[0, 1]) b = Gather<axis = 1>(x, #[2, 3]) y = Concat<axis = 1>(a, b)",
    "no_effect": "a = Add(x, #0.0) m = Mul(a, #1.0) d = Div(m, #1.0) p = Pow(d, #1.0) y = Sub(p, #0.0)",
    "affine_twice": "a = Mul(x, #3.0) b = Add(a, #1.0) c = Mul(b, #0.7) y = Add(c, #2.0)",
    "there_and_back": "a = Add(x, #12582912.0) y = Sub(a, #12582912.0)",
    "reciprocal_product": "i = Div(#1.0, x) y = Mul(i, r)",
    "root_of_square": "p = Pow(x, #2.0) y = Sqrt(p)",
    "inverse_root": "a = Abs(x) s = Sqrt(a) y = Div(r, s)",
    "not_where": "g = Greater(x, r) n = Not(g) y = Where(n, x, z)",
    "floor_of_quotient": "q = Div(x, #41.0) y = Floor(q)",
    "ceil_of_quotient": "q = Div(x, #49.0) y = Ceil(q)",
    "floor_of_fed_quotient": "m = Mul(x, r) q = Div(m, r) y = Floor(q)",
    "whole_quotient": "q = Div(x, #7.0) c = Clip(q, #-99.0, #99.0) y = Cast<to = 6>(c)",
    "compared_quotient": "q = Div(x, #41.0) y = GreaterOrEqual(q, #1.0)",
    "scaled_quotient": "m = Mul(x, #3.0) q = Div(m, #41.0) a = Add(q, #2.0) y = Floor(a)",
    "floor_of_mean": "m = Mean(x, x, x) y = Floor(m)",
    "floor_of_root": "m = Mul(x, x) s = Sqrt(m) y = Floor(s)",
    "rounded_steps": "q = Div(x, #6.0) n = Round(q) c = Clip(n, #-128.0, #127.0) y = Mul(c, #6.0)",
    "through_integers": "c = Clip(x, #-99.0, #99.0) i = Cast<to = 6>(c) y = Cast<to = 1>(i)",
    "through_booleans": "b = Cast<to = 9>(x) f = Cast<to = 1>(b) y = Mul(f, r)",
    "through_float16": "h = Cast<to = 10>(x) f = Cast<to = 1>(h) y = Sub(x, f)",
    "two_pairs": f"{_pair('x', 'a', 0.5)} {_pair('a', 'y', 0.03125)}",
    "relu_pair": f"a = Relu(x) {_pair('a', 'y', 0.05, 'u0')}",
    "clip_pair": f"a = Clip(x, #0.0, #6.0) {_pair('a', 'y', 0.0235294, 'u0')}",
    "pair_pool": f"{_pair('image', 'a')} p = MaxPool<kernel_shape = [2, 2]>(a) {_pair('p', 'y')}",
    "pair_moved": f"{_pair('x', 'a')} t = Transpose(a) y = Reshape(t, #[-1])",
    "pair_sum": f"{_pair('x', 'a')} {_pair('r', 'b', 0.03)} s = Add(a, b) {_pair('s', 'y', 0.11)}",
    "pair_softmax": f"{_pair('x', 'a')} s = Softmax(a) {_pair('s', 'y', 0.00390625, 'u0')}",
    "pair_sigmoid": f"{_pair('x', 'a')} s = Sigmoid(a) {_pair('s', 'y', 0.00390625, 'u0')}",
    "pair_concat": f"{_pair('x', 'a')} {_pair('r', 'b', 0.03)} c = Concat<axis = 1>(a, b) {_pair('c', 'y')}",
    "pair_average": f"{_pair('image', 'a')} p = AveragePool<kernel_shape = [3, 3]>(a) {_pair('p', 'y')}",
    "pair_conv": f"{_pair('image', 'a')} w = DequantizeLinear(@s(4, 16, 1, 1), #0.01, #s0) "
    f"c = Conv(a, w, @(4)) {_pair('c', 'y', 0.2)}",
    "pair_float_conv": f"{_pair('image', 'a')} c = Conv(a, @(4, 16, 1, 1), @(4)) {_pair('c', 'y')}",
    "pair_dense": f"{_pair('matrix', 'a', 0.05, 's0')} w = DequantizeLinear(@s(16, 4), #0.01, #s0) "
    "y = MatMul(a, w)",
    "quantised_weights": "w = DequantizeLinear<axis = 1>(@s(16, 32), @+(32)) y = MatMul(x, w)",
    "cast_weights": "f = Cast<to = 1>(@s(16, 32)) w = Mul(f, @+(32)) y = MatMul(x, w)",
    "dynamic_dense": "q, s, o = DynamicQuantizeLinear(x) i = MatMulInteger(q, @s(16, 4), o, #s0) "
    "f = Cast<to = 1>(i) k = Mul(s, #0.01) m = Mul(f, k) y = Add(m, @(4))",
}
