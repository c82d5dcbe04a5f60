"""Each shortcut gives the plain model's answers on both CPU engines, and leaves what it does not fit."""

import random

import ml_dtypes
import numpy as np
import pytest

from tests.providers.running import REFERENCE, DictionaryStore, find, normal, parse, prepare
from trivium.graph.errors import UnsupportedError
from trivium.graph.passes import shortcuts
from trivium.graph.passes.fold import fold
from trivium.graph.passes.shortcuts import sketch, tiles
from trivium.providers.interface import Effort, Settings
from trivium.tuner.verify.accuracy import error

ENGINES = [REFERENCE, "openvino:cpu"]


def folded(text, opset=20, **constants):
    return fold(parse(text, opset, **constants))


def switched_on(*names):
    return Settings(options=tuple((name, "on") for name in names))


def taken(model, names=shortcuts.NAMES):
    return shortcuts.apply(model, names)[1]


def check(model, name, *inputs):
    """Returns the rewritten model."""
    inputs = inputs or [normal(*model.types[each].sizes, seed=at) for at, each in enumerate(model.inputs)]
    rewritten, applied = shortcuts.apply(model, [name])
    assert applied == (name,)
    expected = prepare(REFERENCE, model)(*inputs)
    for device in ENGINES:
        assert error(list(prepare(device, model, switched_on(name))(*inputs)), list(expected)) < 2e-5, device
    return rewritten


def convolution(batch=1, height=24, width=24, attributes="pads = [1, 1, 1, 1]", bias=", b", tail="Identity"):
    body = f"c = Conv<{attributes}>(x, w{bias})  y = {tail}(c)"
    text = f"(float[{batch}, 32, {height}, {width}] x) => (y) {{ {body} }}"
    return folded(text, w=normal(40, 32, 3, 3), b=normal(40))


@pytest.mark.parametrize("seed", range(8))
def test_winograd_on_any_size_and_padding(seed):
    draw = random.Random(seed)
    pads = f"pads = {[draw.randint(0, 3) for _ in range(4)]}"
    attributes = draw.choice([pads, pads, 'auto_pad = "SAME_UPPER"', 'auto_pad = "VALID"'])
    sizes = draw.randint(1, 2), draw.randint(14, 30), draw.randint(14, 30)
    rewritten = check(convolution(*sizes, attributes, draw.choice(["", ", b"])), "winograd")
    assert "Conv" not in {operation.op_type for operation in rewritten.operations}


@pytest.mark.parametrize(("size", "points"), [(10, 16), (14, 25), (19, 36)])
def test_winograd_takes_the_largest_tile_that_the_image_has_enough_of(size, points):
    rewritten = check(convolution(1, size, size), "winograd")
    assert (points, 32, 40) in {array.shape for array in rewritten.constants.values()}


@pytest.mark.parametrize(
    "model",
    [
        lambda: convolution(attributes="strides = [2, 1]"),
        lambda: convolution(attributes="dilations = [1, 2]"),
        lambda: convolution(height=7, width=7),
        lambda: convolution(batch="n"),
    ],
)
def test_winograd_leaves_other_convolutions(model):
    assert taken(model()) == ()


@pytest.mark.parametrize("device", ENGINES)
@pytest.mark.parametrize("tail", ["Identity", "Relu"])
def test_a_nan_spreads_no_further_than_in_the_plain_model(device, tail):
    model, x = convolution(tail=tail), normal(1, 32, 24, 24)
    fast, plain = prepare(device, model, switched_on("winograd")), prepare(device, model)
    finite = fast(x)[0]
    spoiled = x.copy()
    spoiled[0, 3, 10, 10] = np.nan
    np.testing.assert_array_equal(fast(spoiled)[0], plain(spoiled)[0])
    np.testing.assert_array_equal(fast(x)[0], finite)
    assert 0 < error(finite, plain(x)[0]) < 1e-5


def test_a_nan_is_noticed_in_bfloat16_too():
    model = folded(
        """(bfloat16[1, 32, 24, 24] x) => (y) {
            wide = Cast<to = 1>(x)  c = Conv(wide, w)  y = Cast<to = 16>(c)
        }""",
        w=normal(40, 32, 3, 3),
    )
    x = normal(1, 32, 24, 24).astype(ml_dtypes.bfloat16)
    x[0, 3, 10, 10] = np.nan
    assert np.isnan(prepare(REFERENCE, model, switched_on("winograd"))(x)[0]).sum() == 40 * 3 * 3


@pytest.mark.parametrize(
    ("name", "layer", "x", "w"),
    [
        ("pointwise", "MatMul", [16, 128], (128, 128)),
        ("winograd", "Conv<pads = [1, 1, 1, 1]>", [1, 32, 24, 24], (32, 32, 3, 3)),
        ("polyphase", "ConvTranspose<strides = [2]>", [1, 32, 5], (32, 32, 16)),
    ],
)
def test_tied_weights_stay_tied(name, layer, x, w):
    model = folded(f"(float{x} x) => (y) {{ a = {layer}(x, w)  y = {layer}(a, w) }}", w=normal(*w))
    constants = check(model, name).constants.values()
    assert sum(array.size >= np.prod(w) for array in constants) == 1


def test_weights_grow_only_so_far(monkeypatch):
    monkeypatch.setattr(sketch, "_MOST_GROWTH", 150_000)
    text = "(float[1, 32, 28, 28] x) => (y) { a = Conv(x, v)  y = Conv(a, w) }"
    model = folded(text, v=normal(32, 32, 3, 3), w=normal(32, 32, 3, 3, seed=1))
    assert len(shape_of(check(model, "winograd"), "Conv")) == 1
    text = "(float[1, 32, 2, 2] x) => (y) { y = ConvTranspose<strides = [64, 64]>(x, k) }"
    assert taken(folded(text, k=normal(32, 32, 1, 1))) == ()


def test_polyphase_leaves_empty_weights():
    text = "(float[1, 0, 7] x) => (y) { y = ConvTranspose<strides = [2]>(x, k) }"
    assert taken(folded(text, k=normal(0, 5, 4))) == ()


@pytest.mark.parametrize("seed", range(12))
def test_polyphase_on_any_kernel_and_length(seed):
    draw, rank = random.Random(seed), 1 + seed % 2
    stride = draw.randint(2, 4)
    kernel = [draw.randint(1, 3 * stride) for _ in range(rank)]
    pads = [draw.randint(0, size // 2) for size in kernel * 2]
    extra = [draw.randint(0, min(pad, stride - 1)) for pad in pads[rank:]]
    attributes = f"strides = {[stride] * rank}, pads = {pads}, output_padding = {extra}"
    shape = ", ".join(["n", "6", "h", "w"][: 2 + rank])
    text = f"(float[{shape}] x) => (y) {{ y = ConvTranspose<{attributes}>(x, k{draw.choice(['', ', b'])}) }}"
    check(folded(text, k=normal(6, 5, *kernel), b=normal(5)), "polyphase", normal(2, 6, *[7, 4][:rank]))


def test_polyphase_leaves_an_output_padded_beyond_its_phases():
    text = "(float[1, 6, 7] x) => (y) { y = ConvTranspose<strides = [2], output_padding = [1]>(x, k) }"
    assert taken(folded(text, k=normal(6, 5, 4))) == ()


def test_pointwise_keeps_activations_between_two_layers_in_its_layout():
    model = folded(
        """(float[2, 9, 128] x) => (y, e) {
            p = MatMul(x, up)  a = Add(b, p)  d = Div(a, root)  e = Erf(d)  g = Mul(a, e)
            q = MatMul(g, down)  r = Add(q, x)  y = Add(r, q)
        }""",
        11,
        up=normal(128, 144) / 10,
        down=normal(144, 128) / 10,
        b=normal(144),
        root=np.float32(2**0.5),
    )
    rewritten = check(model, "pointwise")
    first, second = (operation for operation in rewritten.operations if operation.op_type == "Conv")
    assert len(first.inputs) == 3 and rewritten.producers[second.inputs[0]].op_type == "Mul"


def attention(tail="y = Identity(out)", outputs="y", mask=0.0, opset=20, **constants):
    text = f"""(float[2, 12, 32] x) => ({outputs}) {{
        p = MatMul(x, w)  heads = Reshape(p, split)
        q = Transpose<perm = [0, 2, 1, 3]>(heads)  k = Transpose<perm = [0, 2, 3, 1]>(heads)
        product = MatMul(q, k)  scores = Add(product, mask)  weights = Softmax<axis = 3>(scores)
        bad = IsNaN(weights)  good = Where(bad, zero, weights)  mixed = MatMul(good, q)
        rows = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(rows, join)  sum = Add(joined, x)
        mean = {"ReduceMean<axes = [-1]>(sum)" if opset < 18 else "ReduceMean(sum, last)"}
        centred = Sub(sum, mean)  out = MatMul(centred, w)
        {tail}
    }}"""
    return folded(
        text,
        opset,
        w=normal(32, 32) / 8,
        split=[0, 0, 4, 8],
        join=[0, -1, 32],
        mask=np.broadcast_to(np.float32(mask), (1, 1, 12, 12)),
        zero=np.float32(0),
        last=[-1],
        **constants,
    )


def shape_of(model, op_type):
    return [model.types[each.outputs[0]].shape for each in model.operations if each.op_type == op_type]


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    ("tail", "constants", "scores"),
    [
        ("y = Gather<axis = 1>(out, i)", {"i": 0}, (2, 4, 1, 12)),
        ("y = Gather<axis = -2>(out, i)", {"i": [-1]}, (2, 4, 1, 12)),
        ("y = Slice(out, a, b, c)", {"a": [-5], "b": [99], "c": [-2]}, (2, 4, 5, 12)),
        ("y = Slice(out, a, b)", {"a": [0, -99], "b": [2, 3]}, (2, 4, 3, 12)),
        ("y = Gather(out, i)", {"i": 1}, (1, 4, 12, 12)),
        ("y = Gather<axis = 2>(out, i)", {"i": 7}, (2, 4, 12, 12)),
    ],
)
def test_narrow_computes_only_what_is_read(tail, constants, scores, opset):
    model = attention(tail, mask=normal(12, 12), opset=opset, **constants)
    assert shape_of(check(model, "narrow"), "Softmax") == [scores]


@pytest.mark.parametrize(
    ("tail", "outputs", "constants"),
    [
        ("y = Gather<axis = 1>(out, i)", "y, out", {"i": 0}),
        ("y = Gather<axis = 1>(out, i)  z = Gather<axis = 1>(out, j)", "y, z", {"i": 0, "j": 1}),
        ("y = Gather<axis = 1>(out, i)", "y", {"i": [0, 2]}),
        ("y = Slice(out, a, b, c, d)", "y", {"a": [0], "b": [9], "c": [1], "d": [2]}),
        ("s = Softmax<axis = 1>(out)  y = Gather<axis = 1>(s, i)", "y", {"i": 0}),
    ],
)
def test_narrow_leaves_what_is_needed_whole(tail, outputs, constants):
    assert taken(attention(tail, outputs, **constants), ["narrow"]) == ()


@pytest.mark.parametrize("seed", range(20))
def test_narrow_on_random_chains_of_operations(seed):
    draw, names, body = random.Random(seed), ["x"], ""
    steps = [
        "Add({}, {})",
        "Mul({}, row)",
        "MatMul({}, {})",
        "MatMul({}, w)",
        "Tanh({})",
        "Softmax<axis = 1>({})",
    ]
    steps += ["Transpose({})", "Transpose<perm = [1, 0, 2]>({})", "LayerNormalization({}, row)"]
    for index in range(6):
        body += f"v{index} = {draw.choice(steps).format(names[-1], draw.choice(names))} "
        names.append(f"v{index}")
    text = f"(float[5, 5, 5] x) => (y) {{ {body} m = MatMul(v5, w) y = Gather<axis = {seed % 3}>(m, i) }}"
    check(folded(text, w=normal(5, 5), row=normal(5), i=draw.randint(-5, 4)), "narrow")


def test_tiles_never_hold_all_the_scores(monkeypatch):
    monkeypatch.setattr(tiles, "_LARGE", 1000)
    monkeypatch.setattr(tiles, "_TILE", 300)
    assert shape_of(check(attention(mask=normal(12, 12)), "tiles"), "Softmax") == [(2, 1, 12, 12)] * 4
    assert shape_of(check(attention(outputs="y, weights"), "tiles"), "Softmax") == [(2, 4, 12, 12)]


def test_tiles_do_not_each_read_a_large_weight():
    text = "(float[2048, 128] x) => (y) { scores = MatMul(x, w)  y = ReduceMax(scores, last) }"
    assert taken(folded(text, w=normal(128, 2048), last=[1]), ["tiles"]) == ("tiles",)
    assert taken(folded(text, w=np.zeros((128, 32768), np.float32), last=[1]), ["tiles"]) == ()


def test_unmasked_drops_only_what_can_have_no_effect():
    def left(mask):
        model = shortcuts.apply(attention(mask=mask), ["unmasked"])[0]
        return {"mask", "zero"} & model.constants.keys()

    check(attention(), "unmasked")
    assert (left(0), left(-1), left(-np.inf)) == (set(), {"mask"}, {"mask", "zero"})


def test_a_blob_serves_only_the_shortcuts_that_made_it(monkeypatch):
    monkeypatch.setattr("trivium.providers.openvino.blobs._LEAST_SECONDS", -1)
    model, store = convolution(), DictionaryStore()
    device, provider = find("openvino:cpu")
    provider.compile(device, model, switched_on("winograd"), Effort()).remember(store, "key")
    provider.compile(device, model, Settings(), Effort(store=store, key="key"))
    assert store.hits == 0
    provider.compile(device, model, switched_on("winograd"), Effort(store=store, key="key"))
    assert store.hits == 1


@pytest.mark.parametrize("device", ENGINES)
def test_engines_offer_the_shortcuts_that_apply_and_name_a_mistaken_one(device):
    found, provider = find(device)
    assert switched_on("winograd") in provider.variants(found, convolution())
    with pytest.raises(UnsupportedError, match="winograd is 'yes'"):
        prepare(device, convolution(), Settings(options=(("winograd", "yes"),)))
