"""Every kind of variant gives onnxruntime's answer on odd shapes, at WebGPU's minimum limits."""

import zlib
from functools import partial

import numpy as np
import pytest

from tests.providers.wgpu import graphs
from tests.providers.wgpu.graphs import check, normal
from tests.providers.wgpu.running import node
from trivium.providers.wgpu import generation
from trivium.providers.wgpu.kernels.attention import StreamedAttention
from trivium.providers.wgpu.kernels.cooperative import Cooperative
from trivium.providers.wgpu.kernels.elements import Elements
from trivium.providers.wgpu.kernels.registers import RegisterTiles
from trivium.providers.wgpu.kernels.tiles import SHAPES, WorkgroupTiles
from trivium.providers.wgpu.kernels.variants import StoredAttention


def extreme(random):
    """NaN and infinities must stay in their own row and column, whatever a tile's overhang loads."""
    nodes, feeds, weights = graphs.dense(random, 9, 7, 11)
    feeds["x"][0, 3, 0], feeds["x"][1, 0, 0], weights["w"][0, 2] = np.nan, np.inf, -np.inf
    return [nodes[0], node("Add", "p r", "y")], feeds, weights


def half(random):
    nodes, feeds, weights = graphs.dense(random)
    return nodes, *({name: x.astype(np.float16) for name, x in each.items()} for each in (feeds, weights))


PRODUCTS = {
    "dense": graphs.dense,
    "fed weights": partial(graphs.dense, fed=True),
    "aligned": partial(graphs.dense, rows=16, depth=32, columns=24, fed=True),
    "deep": partial(graphs.dense, rows=5, depth=303, columns=9),
    "batched": graphs.batched,
    "convolution": graphs.convolution,
    "sliding": partial(graphs.convolution, channels=32, width=6, plain=True),
    "grouped 1-D": partial(graphs.convolution, rank=1, groups=3),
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

    def run(variant, case):
        stages = []
        monkeypatch.setattr(generation, "candidates", lambda stage, *_: stages.append(stage) or [variant])
        monkeypatch.setattr(graphs.PROVIDER, "support", lambda *_: {})
        narrow = any(x.dtype == np.float16 for x in case[1].values())
        check(case, minimum_gpu, tolerance=2e-3 if narrow else 2e-5)
        assert len(stages) == 1

    return run


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    "variant", [RegisterTiles(0, 3, 8), RegisterTiles(1, 2, 3, 64), WorkgroupTiles(16, 16)], ids=repr
)
def test_products(run_as, random, variant, name):
    run_as(variant, PRODUCTS[name](random))


@pytest.mark.parametrize("shape", SHAPES, ids=repr)
def test_each_workgroup_tile(run_as, random, shape):
    run_as(WorkgroupTiles(*shape), graphs.dense(random, rows=67, columns=131))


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
