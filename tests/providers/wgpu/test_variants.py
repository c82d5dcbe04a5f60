"""Every kind of variant gives onnxruntime's answer on odd shapes, at WebGPU's minimum limits."""

import zlib
from functools import partial

import numpy as np
import onnxruntime
import pytest

from tests.providers.wgpu import graphs
from tests.providers.wgpu.graphs import check, normal
from tests.providers.wgpu.running import PROVIDER, build, execute, node, prepare, run
from trivium.graph.onnx.export import to_proto
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu import generation
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.kernels.attention import StreamedAttention
from trivium.providers.wgpu.kernels.cooperative import Cooperative
from trivium.providers.wgpu.kernels.elements import Elements
from trivium.providers.wgpu.kernels.registers import RegisterTiles
from trivium.providers.wgpu.kernels.tile_choice import TILES
from trivium.providers.wgpu.kernels.tiles import WorkgroupTiles
from trivium.providers.wgpu.kernels.variants import StoredAttention
from trivium.selftest import networks


def extreme(random):
    """NaN and infinities must stay in their own row and column, whatever a tile's overhang loads."""
    nodes, feeds, weights = graphs.dense(random, 9, 7, 11)
    feeds["x"][0, 3, 0], feeds["x"][1, 0, 0], weights["w"][0, 2] = np.nan, np.inf, -np.inf
    return [nodes[0], node("Add", "p r", "y")], feeds, weights


def largest_with_nan(random):
    x = normal(random, 3, 150)
    x[1] = np.nan
    return [node("ReduceMax", "x last", "y")], {"x": x}, {"last": [-1]}


def half(random):
    nodes, feeds, weights = graphs.dense(random)
    return nodes, *({name: x.astype(np.float16) for name, x in each.items()} for each in (feeds, weights))


def pointwise(random):
    """Pixels come in aligned runs of four, though the rows of the image do not."""
    weights = {"w": normal(random, 19, 21, 1, 1), "b": normal(random, 19)}
    return [node("Conv", "x w b", "y")], {"x": normal(random, 2, 21, 6, 6)}, weights


PRODUCTS = {
    "dense": graphs.dense,
    "fed weights": partial(graphs.dense, fed=True),
    "aligned": partial(graphs.dense, rows=16, depth=32, columns=24, fed=True),
    "deep": partial(graphs.dense, rows=5, depth=303, columns=9),
    "batched": graphs.batched,
    "convolution": graphs.convolution,
    "sliding": partial(graphs.convolution, channels=32, width=6, plain=True),
    "grouped 1-D": partial(graphs.convolution, rank=1, groups=3),
    "pointwise": pointwise,
    "depthwise": partial(graphs.convolution, groups=5, channels=1, filters=1),
    "extreme": extreme,
    "float16": half,
}


@pytest.fixture
def random(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def run_as(monkeypatch, minimum_gpu):
    """Checks a case that is one stage, with that stage held to a variant."""

    def run_held(variant, case, device=minimum_gpu):
        stages = []
        monkeypatch.setattr(generation, "candidates", lambda stage, *_: stages.append(stage) or [variant])
        monkeypatch.setattr(graphs.PROVIDER, "support", lambda *_: {})
        narrow = any(x.dtype == np.float16 for x in case[1].values())
        check(case, device, tolerance=2e-3 if narrow else 2e-5)
        assert len(stages) == 1

    return run_held


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    "variant",
    [
        RegisterTiles(0, 3, 8),
        RegisterTiles(1, 2, 3, 64),
        WorkgroupTiles(16, 16),
        WorkgroupTiles(8, 16, slices=2),
    ],
    ids=repr,
)
def test_products(run_as, random, variant, name):
    run_as(variant, PRODUCTS[name](random))


@pytest.mark.parametrize("tiles", TILES, ids=repr)
def test_each_workgroup_tile(run_as, random, gpu, tiles):
    if tiles.workgroup_bytes > Capabilities.of(gpu).workgroup_bytes:
        pytest.skip("the device has too little workgroup memory, so this tile is never offered")
    run_as(tiles, graphs.dense(random, rows=67, depth=2 * tiles.depth + 4, columns=132), gpu)


def test_a_large_register_tile(run_as, random):
    run_as(RegisterTiles(0, 4, 32), graphs.dense(random, 37, 22, 70))


@pytest.mark.parametrize(
    "case", [partial(graphs.dense, depth=76), PRODUCTS["sliding"]], ids=["dense", "convolution"]
)
def test_split_depth(run_as, random, case):
    run_as(WorkgroupTiles(16, 16, parts=4), case(random))


@pytest.mark.parametrize(
    "case",
    [partial(graphs.dense, rows=1, depth=131), partial(graphs.batched, depth=45), extreme],
    ids=["columns", "terms", "extreme"],
)
def test_matrix_times_vector(run_as, random, case):
    run_as(Cooperative(4, 16), case(random))


@pytest.mark.parametrize(
    "variant", [Elements(), Elements(8, 3), Cooperative(1, 256), Cooperative(32, 8)], ids=repr
)
@pytest.mark.parametrize(
    "case",
    [graphs.layer_norm, graphs.softmax, partial(graphs.softmax, axis=1)],
    ids=["norm", "last", "middle"],
)
def test_rows(run_as, random, variant, case):
    run_as(variant, case(random))


@pytest.mark.parametrize("lanes", [32, 128])
@pytest.mark.parametrize("case", [graphs.layer_norm, graphs.softmax, largest_with_nan])
def test_rows_joined_in_subgroups(run_as, random, gpu, lanes, case):
    if not Capabilities.of(gpu).subgroups:
        pytest.skip("the device has no subgroups")
    run_as(Cooperative(1, lanes, subgroups=True), case(random), gpu)


@pytest.mark.parametrize("variant", [Elements(8, 5), Cooperative(2, 32)], ids=repr)
@pytest.mark.parametrize(("operator", "dtype"), [("ReduceSum", "int64"), ("ReduceMax", "float32")])
def test_reductions(run_as, random, variant, operator, dtype):
    x = (normal(random, 7, 3, 71) * 1e9 - 5e9).astype(dtype)
    run_as(variant, ([node(operator, "x axes", "y")], {"x": x}, {"axes": [0, 2]}))


@pytest.mark.parametrize(
    "variant", [StreamedAttention(2, 4, 8), StreamedAttention(1, 2, 32), StoredAttention()], ids=repr
)
@pytest.mark.parametrize(("keys", "zeros"), [(12, False), (139, True)])
def test_attention(run_as, random, variant, keys, zeros):
    run_as(variant, graphs.attention(random, keys, zeros))


@pytest.mark.parametrize("family", ["hardware", "software"])
@pytest.mark.parametrize("rank", ["0", "1"])
def test_the_variants_on_offer(minimum_gpu, random, family, rank):
    for case in (
        graphs.dense(random, 21, 128, 19),
        graphs.dense(random, 1, 200, 90),
        graphs.layer_norm(random),
    ):
        check(case, minimum_gpu, family=family, variant=rank)


@pytest.mark.parametrize("family", ["hardware", "software"])
@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (1, 1, 1)])
def test_empty_and_single(minimum_gpu, random, family, sizes):
    feeds = {"a": normal(random, *sizes[:2]), "b": normal(random, *sizes[1:])}
    check(([node("MatMul", "a b", "p"), node("Softmax", "p", "y")], feeds, {}), minimum_gpu, family=family)


@pytest.mark.parametrize("name", ["dense", "aligned", "deep", "batched", "sliding", "float16"])
def test_products_in_float16(gpu, minimum_gpu, random, name):
    """They round where the device has float16, and are exact where it has not."""
    case = PRODUCTS[name](random)
    check(case, gpu, tolerance=4e-3, precision="f16", family="hardware")
    if name != "float16":
        check(case, minimum_gpu, precision="f16", family="hardware")
    if name == "aligned" and Capabilities.of(gpu).float16:
        with pytest.raises(AssertionError):
            check(case, gpu, precision="f16", family="hardware")


@pytest.mark.parametrize("seed", range(8))
def test_packed_integer_products_are_exact(minimum_gpu, seed):
    random = np.random.default_rng(seed)
    rows, depth, columns = [(19, 70, 22), (1, 131, 9), (8, 1028, 8), (5, 3, 6)][seed % 4]

    def draw(dtype, *shape):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    left, right = random.choice([np.int8, np.uint8], 2)
    feeds = {"a": draw(left, 2, rows, depth), "a_zero": draw(left)}
    weights = {"b": draw(right, depth, columns), "b_zero": draw(right, columns) * (seed % 3 > 0)}
    a, a_zero, b, b_zero = (each.astype(np.int32) for each in (feeds | weights).values())
    feeds, weights = (feeds, weights) if seed < 4 else (feeds | weights, {})
    model = prepare(build([node("MatMulInteger", "a b a_zero b_zero", "y")], feeds, weights), feeds)
    (found,) = run(model, feeds, minimum_gpu, family="hardware")
    np.testing.assert_array_equal(found, (a - a_zero) @ (b - b_zero), strict=True)


@pytest.mark.parametrize("family", ["hardware", "software"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_4_bit_decoder_never_widens_its_weights(minimum_gpu, family, tokens):
    model, feeds = networks.decoder(layers=1, vocabulary=64, tokens=tokens, cached=7)
    executable = PROVIDER.compile(minimum_gpu, model, Settings(options=(("family", family),)), Effort())
    expected = onnxruntime.InferenceSession(to_proto(model).SerializeToString()).run(None, feeds)
    for found, wanted in zip(execute(executable, model, feeds, minimum_gpu), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())
    assert executable.arena_bytes < 4 * 576 * 576
