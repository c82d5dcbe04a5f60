"""Products of dequantised tensors run as integers where that is exact, and as floats where it is not.

`TRIVIUM_TEST_SEEDS=40` draws more.
"""

import os

import numpy as np
import pytest

from tests.providers.wgpu.operators.drawing import Draw, reference
from tests.providers.wgpu.running import PROVIDER, build, execute, node
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.providers.interface import Effort, Settings

SEEDS = range(int(os.environ.get("TRIVIUM_TEST_SEEDS", 6)))
FAMILIES = ["hardware", "software"]


class Product:
    """An operation on `a` and `b`, which are each dequantised."""

    def __init__(self, seed=0):
        self.draw, self.nodes, self.feeds, self.constants = Draw(seed), [], {}, {}

    def operand(self, name, shape, axis=None, *, fed=False, dtype=None, scale=np.float32, block_size=0):
        draw, dtype = self.draw, dtype or self.draw.dtype("int8 uint8")
        sizes = [] if axis is None else [shape[axis]]
        if block_size:
            sizes = [size // block_size if at == axis else size for at, size in enumerate(shape)]
        (self.feeds if fed else self.constants)[f"{name}_codes"] = draw.array(shape, dtype, extreme=True)
        self.constants[f"{name}_scale"] = np.asarray(draw.random.uniform(0.001, 0.02, sizes), scale)
        if has_zero := draw.integer(0, 3):
            zero = draw.array(sizes, dtype, extreme=True)
            (self.feeds if has_zero == 1 else self.constants)[f"{name}_zero"] = zero
        inputs = f"{name}_codes {name}_scale" + f" {name}_zero" * bool(has_zero)
        self.nodes.append(node("DequantizeLinear", inputs, name, axis=axis, block_size=block_size))
        return self

    def of(self, op_type, bias=None, **attributes):
        if bias is not None:
            self.constants["c"] = self.draw.array(bias)
        self.nodes.append(node(op_type, "a b" if bias is None else "a b c", "y", **attributes))
        return self

    def check(self, device, family, open_axes=(), sizes=(), precision=None, tolerance=1e-5):
        """Gives the answers, the last of them with `a` at the last of the `sizes` on its open axes."""
        proto, runs = build(self.nodes, self.feeds, self.constants), [self.feeds]
        del proto.graph.value_info[:]
        proto.graph.output[0].type.tensor_type.ClearField("shape")
        codes = self.feeds["a_codes"]
        for axis in open_axes:
            proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"open{axis}"
        for size in sizes:
            shape = [size if axis in open_axes else each for axis, each in enumerate(codes.shape)]
            runs.append(self.feeds | {"a_codes": self.draw.array(shape, codes.dtype, extreme=True)})
        model = fold(load(proto))
        assert not PROVIDER.support(device, model)
        settings = Settings(precision=precision, options=(("family", family),))
        executable = PROVIDER.compile(device, model, settings, Effort())
        for feeds in runs:
            (found,), (wanted,) = execute(executable, model, feeds, device), reference(proto, feeds)
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(found, wanted, 0, tolerance * np.abs(wanted).max(initial=0))
        return found


@pytest.fixture
def shaders(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DUMP", str(tmp_path))
    return lambda: "".join(each.read_text() for each in tmp_path.glob("*.wgsl"))


def matmul(seed, is_open=False):
    case = Product(seed)
    draw = case.draw
    batch, rows, depth, columns = (
        draw.shape(0, 1),
        draw.pick(1, 5, 33),
        draw.pick(3, 64, 301),
        draw.pick(1, 6, 40),
    )
    case.operand("a", [*batch, rows, depth], None if is_open else draw.maybe(-2), fed=True)
    return case.operand("b", [*draw.broadcast(batch), depth, columns], draw.maybe(-1), fed=draw.flag()).of(
        "MatMul"
    )


def gemm(seed, is_open=False):
    case = Product(seed)
    draw = case.draw
    rows, depth, columns = draw.pick(1, 5, 33), draw.pick(3, 64, 301), draw.pick(6, 40)
    left, right = 0 if is_open else draw.flag(), draw.flag()
    case.operand(
        "a", [depth, rows] if left else [rows, depth], None if is_open else draw.maybe(left), fed=True
    )
    case.operand("b", [columns, depth] if right else [depth, columns], draw.maybe(1 - right), fed=draw.flag())
    factors = {"alpha": draw.pick(1.0, -0.5), "beta": draw.pick(1.0, 0.0, 2.0)}
    return case.of("Gemm", draw.maybe([columns]), transA=left, transB=right, **factors)


def convolution(seed, is_open=False):
    case = Product(seed)
    draw = case.draw
    rank, group, channels, features = (
        draw.pick(1, 2, 2),
        draw.pick(1, 1, 2),
        draw.pick(1, 3, 8, 37),
        draw.pick(2, 9),
    )
    case.operand("a", [draw.pick(1, 2), group * channels, *draw.integers(5, 9, rank)], fed=True)
    case.operand(
        "b", [group * features, channels, *draw.integers(1, 3, rank)], draw.maybe(0), fed=draw.flag()
    )
    padding = draw.pick(
        {"pads": draw.integers(0, 2, 2 * rank), "dilations": draw.integers(1, 2, rank)},
        {"auto_pad": "SAME_LOWER"},
    )
    return case.of(
        "Conv", draw.maybe([group * features]), group=group, strides=draw.integers(1, 2, rank), **padding
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("drawer", [matmul, gemm, convolution])
def test_a_product_of_bytes_gives_the_references_answer(minimum_gpu, shaders, drawer, seed, family):
    drawer(seed).check(minimum_gpu, family)
    assert ("dot4I8Packed" in shaders()) == (family == "hardware")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.parametrize(("drawer", "axes"), [(matmul, [-2]), (gemm, [0]), (convolution, [0, -1])])
def test_with_open_sizes(minimum_gpu, shaders, drawer, axes, seed, family):
    case = drawer(seed, is_open=True)
    rank = case.feeds["a_codes"].ndim
    case.check(minimum_gpu, family, [axis % rank for axis in axes], [6, 7, 23])
    assert ("dot4I8Packed" in shaders()) == (family == "hardware")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize(
    ("op_type", "a", "b", "group"),
    [
        ("MatMul", [8, 2000], [2000, 8], None),
        ("Conv", [1, 200, 5, 5], [8, 200, 3, 3], 1),
        ("Conv", [1, 1, 9, 9], [8, 1, 3, 3], 1),
        ("Conv", [1, 8, 9, 9], [8, 1, 3, 3], 8),
    ],
)
def test_sums_are_exact_to_the_last_bit(gpu, op_type, a, b, group, precision, family):
    """Sums of the dequantised floats would round at each term."""
    case = Product().operand("a", a, fed=True).operand("b", b).of(op_type, group=group)
    found, given = case.check(gpu, family, precision=precision), case.feeds | case.constants
    whole = {name: given[f"{name}_codes"].astype(np.float32) - given.get(f"{name}_zero", 0) for name in "ab"}
    if op_type == "MatMul":
        sums = whole["a"].astype(np.int64) @ whole["b"].astype(np.int64)
    else:
        windows = np.lib.stride_tricks.sliding_window_view(whole["a"].astype(np.int64), (3, 3), (2, 3))
        sums = np.einsum(
            "ncyxij,fcij->nfyx" if group == 1 else "nfyxij,fcij->nfyx", windows, whole["b"].astype(np.int64)
        )
    np.testing.assert_array_equal(found, sums.astype(np.float32) * (given["a_scale"] * given["b_scale"]))


NEAR_MISSES = {
    "a scale along a's depth": ("MatMul", ([6, 8], {"axis": 1}), ([8, 8], {})),
    "a scale along b's depth": ("MatMul", ([6, 8], {}), ([8, 8], {"axis": 0})),
    "a scale along a transposed depth": ("Gemm", ([6, 8], {}), ([8, 8], {"axis": 1})),
    "scales in blocks": ("MatMul", ([6, 32], {}), ([32, 8], {"axis": 0, "block_size": 16})),
    "16-bit codes": ("MatMul", ([6, 8], {"dtype": np.int16}), ([8, 8], {})),
    "float16": ("MatMul", ([6, 8], {"scale": np.float16}), ([8, 8], {"scale": np.float16})),
    "a vector": ("MatMul", ([8], {}), ([8, 8], {})),
    "a scale for each channel of an image": ("Conv", ([1, 4, 5, 5], {"axis": 1}), ([4, 4, 3, 3], {})),
    "a scale along a filter": ("Conv", ([1, 4, 5, 5], {}), ([4, 4, 3, 3], {"axis": 1})),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_in_floats(gpu, shaders, name):
    op_type, (a, first), (b, second) = NEAR_MISSES[name]
    case = Product().operand("a", a, fed=True, **first).operand("b", b, **second)
    case.of(op_type, transB=1 if op_type == "Gemm" else None)
    case.check(gpu, "hardware", tolerance=4e-3 if name == "float16" else 1e-5)
    assert "dot4I8Packed" not in shaders()


@pytest.mark.parametrize(("depth", "is_packed"), [(33025, True), (33026, False)])
def test_a_sum_that_could_overflow_stays_in_floats(gpu, shaders, depth, is_packed):
    case = Product()
    case.feeds = {
        "a_codes": np.full((2, depth), 255, np.uint8),
        "b_codes": np.full((depth, 2), 255, np.uint8),
    }
    case.constants = {"scale": np.float32(2**-8)}
    case.nodes = [node("DequantizeLinear", f"{name}_codes scale", name) for name in "ab"]
    case.of("MatMul").check(gpu, "hardware", tolerance=1e-4)
    assert ("dot4I8Packed" in shaders()) == is_packed
