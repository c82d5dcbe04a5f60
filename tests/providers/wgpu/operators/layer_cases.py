"""Random cases of the operators that make up a network's layers. Each public function draws one."""

import numpy as np

from tests.providers.wgpu.operators.drawing import Case, Fixed, fixed


def _window(draw, dilated=True):
    """Spatial sizes, a kernel that fits in them, and the attributes of its walk."""
    rank = draw.pick(1, 2, 2, 3)
    kernel = draw.integers(1, 3, rank)
    attributes = {"strides": draw.maybe(draw.integers(1, 3, rank))}
    if draw.integer(0, 2):
        attributes["pads"] = [draw.integer(0, size - 1) for size in kernel * 2]
        attributes["dilations"] = draw.maybe(draw.integers(1, 2, rank)) if dilated else None
    else:
        attributes["auto_pad"] = draw.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        attributes["strides"] = [draw.integer(1, size) for size in kernel]
    return draw.integers(5, 9, rank), kernel, attributes


def convolution(draw):
    sizes, kernel, attributes = _window(draw)
    group, channels, features = draw.integers(1, 3, 3)
    dtype = draw.dtype("float32 float32 float16")
    x = draw.array([draw.pick(1, 2, 0), group * channels, *sizes], dtype)
    weights = draw.weight(draw.array([group * features, channels, *kernel], dtype))
    return Case(
        "Conv", x, weights, draw.maybe(draw.array([group * features], dtype)), group=group, **attributes
    )


def transposed_convolution(draw):
    sizes, kernel, attributes = _window(draw)
    group, channels, features = draw.integers(1, 3, 3)
    if (strides := attributes["strides"]) and "auto_pad" not in attributes:
        attributes["output_padding"] = draw.maybe([draw.integer(0, stride - 1) for stride in strides])
    x = draw.array([draw.integer(1, 2), group * channels, *sizes])
    weights = draw.weight(draw.array([group * channels, features, *kernel]))
    return Case(
        "ConvTranspose", x, weights, draw.maybe(draw.array([group * features])), group=group, **attributes
    )


def max_pool(draw):
    sizes, kernel, attributes = _window(draw)
    x = draw.array([2, 3, *sizes], draw.dtype("float32 int8 uint8"))
    attributes |= {"ceil_mode": draw.flag(), "storage_order": draw.flag(), "outputs": draw.integer(1, 2)}
    return Case("MaxPool", x, kernel_shape=kernel, **attributes)


def other_pools(draw):
    sizes, kernel, attributes = _window(draw)
    x = draw.array([2, 3, *sizes])
    attributes |= {"ceil_mode": draw.flag(), "kernel_shape": kernel}
    return draw.pick(
        Case("AveragePool", x, count_include_pad=0, **attributes),
        Case("AveragePool", x, count_include_pad=1, **attributes),
        Case("LpPool", x, p=draw.integer(1, 3), **attributes),
        Case(draw.pick("GlobalAveragePool", "GlobalMaxPool"), x),
    )


def resize(draw):
    mode, sizes = draw.pick("nearest", "nearest", "linear", "cubic"), draw.integers(1, 9, 2)
    transform = draw.pick(
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    )
    x = draw.array([1, 2, *sizes], draw.dtype("float32 uint8 int32") if mode == "nearest" else np.float32)
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    attributes["nearest_mode"] = draw.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    attributes["exclude_outside"] = draw.flag() if mode == "cubic" else None
    if draw.flag():
        return Case("Resize", x, None, None, fixed([1, 2, *draw.integers(1, 14, 2)]), **attributes)
    scales = [1, 1, *(draw.pick(1, 2, 3, 1.5, 1.7, 0.6 if size > 1 else 4) for size in sizes)]
    return Case("Resize", x, None, fixed(scales, np.float32), **attributes)


def old_resize(draw):
    x, mode, name = draw.array([1, 2, 5, 6]), draw.pick("nearest", "linear"), draw.pick("Resize", "Upsample")
    scales = [1, 1, *(draw.pick(2, 1.5, 0.6 if name == "Resize" else 3) for _ in "hw")]
    return Case(name, x, fixed(scales, np.float32), mode=mode, opset=10 if name == "Resize" else 9)


def grid_sample(draw):
    rank = draw.pick(2, 2, 3)
    mode = draw.pick("nearest", "linear", "cubic" if rank == 2 else "linear")
    x, grid = (
        draw.array([2, 2, *draw.integers(2, 5, rank)]),
        draw.array([2, *draw.integers(1, 4, rank), rank]),
    )
    padding = draw.pick("zeros", "border", "reflection")
    return Case("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=draw.flag())


def roi_align(draw):
    corners = draw.random.uniform(-2, 12, (3, 2, 2)).astype(np.float32)
    attributes = {
        "output_height": 2,
        "output_width": 3,
        "sampling_ratio": draw.integer(1, 2),
        "spatial_scale": 0.75,
        "opset": 16,
    }
    attributes["coordinate_transformation_mode"] = draw.pick("half_pixel", "output_half_pixel")
    boxes = np.sort(corners, 1).reshape(3, 4)
    return Case(
        "RoiAlign",
        draw.array([2, 2, 7, 8]),
        boxes,
        np.int64([1, 0, 1]),
        mode=draw.pick("avg", "max"),
        **attributes,
    )


def normalization(draw):
    shape, dtype = [2, 6, *draw.shape(1, 2)], draw.dtype("float32 float32 float16")
    shape[-1] += 2
    x, axis = draw.array(shape, dtype), draw.axis(shape)
    scale, bias, mean = (draw.weight(draw.array([6], dtype)) for _ in range(3))
    return draw.pick(
        lambda: Case("LayerNormalization", x, draw.array(shape[axis:], dtype), axis=axis, outputs=3),
        lambda: Case("RMSNormalization", x, draw.array(shape[axis:], dtype), axis=axis),
        lambda: Case("InstanceNormalization", x, scale, bias, epsilon=0.01),
        lambda: Case("GroupNormalization", x, scale, bias, num_groups=draw.pick(1, 2, 3)),
        lambda: Case(
            "BatchNormalization",
            x,
            scale,
            bias,
            mean,
            draw.weight(np.abs(draw.array([6], dtype))),
            opset=draw.pick(9, 15),
        ),
        lambda: Case("LpNormalization", x, axis=axis, p=draw.integer(1, 2)),
        lambda: Case("LRN", draw.array([2, 6, 3, 3]), size=draw.pick(1, 3, 5), alpha=0.5),
    )()


def recurrent(draw):
    name, gates = draw.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, sides = draw.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    steps, batch, width, units = (
        draw.integer(1, 5),
        draw.integer(1, 3),
        draw.integer(1, 5),
        draw.pick(1, 5, 16, 259),
    )

    def weights(*shape):
        return draw.weight(draw.array([sides, *shape]) / np.float32(np.sqrt(units)))

    inputs = [draw.array([steps, batch, width]), weights(gates * units, width), weights(gates * units, units)]
    optional = [weights(2 * gates * units), np.int32(draw.integers(1, steps, batch)), weights(batch, units)]
    attributes = {"direction": direction, "hidden_size": units, "clip": draw.maybe(0.8), "outputs": 2}
    if name == "GRU":
        attributes["linear_before_reset"] = draw.flag()
    if name == "LSTM":
        optional += [weights(batch, units), weights(3 * units)]
        attributes |= {"input_forget": draw.flag(), "outputs": 3}
        attributes["activations"] = draw.maybe(["Sigmoid", "Softsign", "Relu"] * sides)
    return Case(name, *inputs, *map(draw.maybe, optional), **attributes)


def attention(draw):
    batch, heads, shared, rows, columns, size = draw.integers(1, 3, 3) + draw.integers(1, 9, 3)
    query, key, value = (
        draw.array([batch, *shape, size]) for shape in ([heads * shared, rows], *[[heads, columns]] * 2)
    )
    mask = draw.maybe(
        draw.array(draw.pick([rows, columns], [batch, 1, rows, columns]), draw.dtype("bool float32"))
    )
    return Case(
        "Attention",
        query,
        key,
        value,
        mask,
        is_causal=draw.flag(),
        softcap=draw.maybe(2.0),
        scale=draw.maybe(0.3),
    )


def integer_products(draw):
    def codes(*shape):
        return draw.array(shape, np.uint8, extreme=True)

    rows, depth, columns = draw.integer(1, 5), draw.pick(3, 258, 384, 521), draw.integer(1, 5)
    a, b, scale = codes(2, rows, depth), Fixed(codes(depth, columns)), fixed(0.02, np.float32)
    channels, group = draw.pick(2, 40), draw.pick(1, 3)
    x, weights = codes(2, channels * group, 5, 5), Fixed(codes(6, channels, 3, 3))
    quantized = [
        x,
        scale,
        codes(),
        weights,
        scale,
        codes(),
        fixed(3, np.float32),
        codes(),
        draw.array([6], np.int32),
    ]
    return draw.pick(
        Case("MatMulInteger", a, b, draw.maybe(codes()), draw.maybe(codes(columns))),
        Case("QLinearMatMul", a, scale, codes(), b, scale, codes(), fixed(5, np.float32), codes()),
        Case("ConvInteger", x, weights, codes(), codes(), pads=[1, 0, 1, 1], group=group),
        Case("QLinearConv", *quantized, pads=[1, 1, 1, 1], group=group),
        Case(
            "com.microsoft.MatMulIntegerToFloat", a, b, scale, scale, codes(), codes(), draw.array([columns])
        ),
        Case("com.microsoft.DynamicQuantizeMatMul", draw.array(a.shape), b, scale, codes()),
    )


def fused(draw):
    x, vector, scale = draw.array([2, 3, 8]), draw.array([8]), fixed(0.1, np.float32)
    image, codes, zero = (
        draw.array([1, 2, 5, 5]),
        draw.array([1, 3, 4, 5], np.uint8, True),
        fixed(100, np.uint8),
    )
    tokens, table = np.abs(draw.array([2, 3], np.int32)), draw.array([10, 8])
    cases = [
        ("BiasGelu", [x, vector], {}),
        ("FastGelu", [x, draw.maybe(vector)], {}),
        ("Gelu", [x], {}),
        ("QuickGelu", [x], {}),
        ("FusedMatMul", [x, x], {draw.pick("transA", "transB"): 1, "alpha": 0.5}),
        ("FusedGemm", [x[0], table], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2}),
        (
            "FusedConv",
            [image, draw.array([3, 2, 3, 3])],
            {"activation": "Clip", "activation_params": [0.0, 2.0]},
        ),
        (
            "SkipLayerNormalization",
            [x, 2 * x[::-1], vector, vector, vector],
            {"outputs": ["y", "", "", "sum"]},
        ),
        ("SkipSimplifiedLayerNormalization", [x, 2 * x[::-1], vector, vector], {}),
        (
            "EmbedLayerNormalization",
            [tokens, tokens % 2, table, -table, table[:2], vector, vector, tokens % 2],
            {"outputs": 2},
        ),
        (
            "RotaryEmbedding",
            [x, draw.pick(tokens.astype(np.int64), np.int64([2])), table[:, :2].copy(), table[:, 2:4].copy()],
            {"interleaved": draw.flag()},
        ),
        (
            draw.pick("QLinearAdd", "QLinearMul"),
            [codes, scale, zero, ~codes[0, 0], scale, zero, fixed(0.7, np.float32), zero],
            {"slack": 1},
        ),
        (
            "QLinearGlobalAveragePool",
            [codes, scale, zero, scale, zero],
            {"slack": 1, "channels_last": draw.flag()},
        ),
    ]
    name, inputs, attributes = cases[draw.seed % len(cases)]
    return Case(f"com.microsoft.{name}", *inputs, **attributes)


def fused_attention(draw):
    x, bias = draw.array([2, 5, 8]), draw.array([24])
    flags = np.int32(draw.array(draw.pick([2, 5], [2, 5, 5]), bool))
    mask, added = (
        draw.pick(None, np.int32([3, 5]), flags | (np.arange(5) == 0)),
        draw.maybe(draw.array([2, 2, 5, 5])),
    )
    attributes = {"num_heads": 2, "unidirectional": draw.flag(), "scale": draw.maybe(0.1)}
    if draw.flag():
        return Case(
            "com.microsoft.Attention", x, draw.array([8, 24]) / 3, bias, mask, None, added, **attributes
        )
    key, value = draw.array(x.shape), draw.array(x.shape)
    return Case(
        "com.microsoft.MultiHeadAttention", x, key, value, draw.maybe(bias), mask, added, **attributes
    )


def matmul_n_bits(draw):
    bits, depth, columns = draw.pick(4, 4, 2), draw.pick(16, 40, 64), draw.integer(1, 5)
    blocks = -(-depth // 16)
    codes = Fixed(draw.array([columns, blocks, 2 * bits], np.uint8, extreme=True))
    zeros = draw.maybe(Fixed(draw.array([columns, -(-blocks * bits // 8)], np.uint8, extreme=True)))
    inputs = [
        draw.array([draw.integer(1, 2), 3, depth]),
        draw.pick(codes, codes, codes.array),
        Fixed(draw.array([columns, blocks])),
        zeros,
    ]
    return Case("com.microsoft.MatMulNBits", *inputs, K=depth, N=columns, bits=bits, block_size=16)


def gather_block_quantized(draw):
    bits, rows, blocks = draw.pick(4, 8), draw.integer(2, 9), draw.integer(1, 3)
    codes = Fixed(draw.array([rows, blocks * 2 * bits], np.uint8, extreme=True))
    zeros = draw.maybe(Fixed(draw.array([rows, -(-blocks * bits // 8)], np.uint8, extreme=True)))
    inputs = [codes, draw.indices([2, 3], rows), Fixed(draw.array([rows, blocks])), zeros]
    return Case("com.microsoft.GatherBlockQuantized", *inputs, bits=bits, block_size=16)


def group_query_attention(draw):
    """A first prompt, a token for sequences of unequal lengths, a later chunk, or a cache with room."""
    batch, fresh, cached, total = [(2, 5, 0, 5), (2, 1, 6, 7), (1, 3, 4, 7), (1, 2, 9, 6)][draw.seed % 4]
    last = np.int32([total - 1, total - 1 - 2 * (fresh == 1)][:batch])
    parts = [draw.array([batch, fresh, 32 * heads]) for heads in (4, 2, 2)]
    parts = draw.pick(parts, [np.concatenate(parts, 2), None, None])
    past = [draw.array([batch, 2, cached, 32]) for _ in range(2)]
    rotary, angles = draw.pick(0, 1, 1), draw.array([16, draw.pick(8, 16)])
    tables = [Fixed(np.cos(angles)), Fixed(np.sin(angles))] if rotary else []
    return Case(
        "com.microsoft.GroupQueryAttention",
        *[*parts, *past, last, fixed(total, np.int32), *tables],
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=rotary,
        rotary_interleaved=draw.flag(),
        local_window_size=draw.maybe(3),
        softcap=draw.maybe(2.0),
        scale=draw.maybe(0.3),
    )
