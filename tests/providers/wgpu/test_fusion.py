"""What should be one kernel is one kernel, and fusing never changes a result."""

import numpy as np
import pytest

from tests.providers.wgpu import graphs
from tests.providers.wgpu.graphs import check, normal
from tests.providers.wgpu.running import build, node, prepare
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import fuse
from trivium.providers.wgpu.generation import Generator
from trivium.providers.wgpu.lowering import lower
from trivium.providers.wgpu.packing import Packed
from trivium.providers.wgpu.values import Values


@pytest.fixture
def random():
    return np.random.default_rng(0)


def generate(case, outputs="y"):
    """The generator for a GPU with the minimum limits. It needs no device."""
    network = lower(Values(prepare(build(*case, outputs), case[1])), Capabilities())
    return Generator(fuse(network.outputs, Capabilities().bindings), Capabilities())


def test_decomposed_gelu_is_an_epilogue(gpu, random):
    nodes, feeds, constants = graphs.dense(random, 9, 8, 7)
    nodes[2:] = [
        node("Div", "q root", "a"),
        node("Erf", "a", "e"),
        node("Add", "e one", "f"),
        node("Mul", "q f", "g"),
        node("Mul", "g r", "y"),
    ]
    executable = check((nodes, feeds, constants | {"root": np.float32(2**0.5), "one": np.float32(1)}), gpu)
    assert executable.operations == ("p",)


def test_a_value_with_two_readers_is_computed_once(gpu, random):
    executable = check(graphs.dense(random, 5, 6, 7), gpu, outputs="q y")
    assert executable.operations == ("p", "y")


def test_producers_write_straight_into_a_concatenation(random):
    nodes = [node("MatMul", "x w", "a"), node("Relu", "x", "b"), node("Concat", "a b", "y", axis=1)]
    assert len(generate((nodes, {"x": normal(random, 9, 8)}, {"w": normal(random, 8, 8)})).kernels()) == 2


def test_like_layers_share_a_kernel_and_tied_weights_one_packing(random):
    nodes = [
        node("MatMul", "x w", "a"),
        node("MatMul", "a w", "b"),
        node("MatMul", "b v", "c"),
        node("MatMul", "c w", "y"),
    ]
    weights = {name: normal(random, 32, 32) for name in "wv"}
    generator = generate((nodes, {"x": normal(random, 32, 32)}, weights))
    assert [pattern.uses for pattern in generator.patterns] == [1, 3]
    assert (
        len({t.identity for kernel in generator.kernels() for t in kernel.tensors if isinstance(t, Packed)})
        == 2
    )


def test_a_gpu_defaults_to_workgroup_memory(random):
    def names(case):
        return [kernel.name for kernel in generate(case).kernels()]

    assert "workgroup tiles" in names(graphs.dense(random, 512, 64, 512))[0]
    assert "shared by" in names(graphs.dense(random, 1, 512, 512))[0]
    assert len(names(graphs.dense(random, 32, 4096, 64))) == 2  # Split along the depth, and summed.


def test_the_dials_turn_off_fusion_and_reuse(gpu, random, monkeypatch, tmp_path):
    case = graphs.dense(random, 5, 6, 7)
    monkeypatch.setenv("TRIVIUM_DISABLE", "fusion")
    reused = check(case, gpu)
    monkeypatch.setenv("TRIVIUM_DISABLE", "fusion,reuse")
    monkeypatch.setenv("TRIVIUM_DUMP", str(tmp_path))
    assert check(case, gpu).arena_bytes > reused.arena_bytes
    assert len(list(tmp_path.glob("*.wgsl"))) == len(reused.operations) == 4


def test_a_long_chain_is_cut_into_kernels(gpu, random):
    nodes = [node(("Add", "Mul")[n % 2], f"v{n} x", f"v{n + 1}") for n in range(600)]
    feeds = {"v0": normal(random, 5), "x": normal(random, 5) / 4}
    assert 1 < len(check((nodes, feeds, {}), gpu, outputs="v600").operations) < 12


def random_graph(random, length):
    """Operations on tensors of 120 elements, which reshape into one another in many ways."""
    layouts = [(4, 5, 6), (6, 4, 5), (2, 6, 10), (1, 8, 15), (5, 24, 1), (4, 6, 5)]
    shapes, nodes, constants = {"x": layouts[0]}, [], {}
    for number in range(length):
        name, source = f"v{number}", list(shapes)[-min(int(random.geometric(0.7)), len(shapes))]
        shape, axis, extra = shapes[source], int(random.integers(3)), f"c{number}"
        twin = random.choice([each for each in shapes if shapes[each] == shape])
        match random.integers(9):
            case 0:
                constants[extra] = shape = layouts[random.integers(len(layouts))]
                nodes.append(node("Reshape", f"{source} {extra}", name))
            case 1:
                order = random.permutation(3).tolist()
                shape = tuple(shape[each] for each in order)
                nodes.append(node("Transpose", source, name, perm=order))
            case 2:
                constants[extra] = normal(random, shape[-1], shape[-1]) / 3
                nodes.append(node("MatMul", f"{source} {extra}", name))
            case 3:
                nodes.append(node("Softmax", source, name, axis=axis))
            case 4:
                constants[extra] = [axis]
                nodes.append(
                    node(random.choice(["ReduceMax", "ReduceMean"]), f"{twin} {extra}", f"r{number}")
                )
                nodes.append(node("Sub", f"{source} r{number}", name))
            case 5:
                constants[extra] = random.integers(shape[axis], size=shape[axis])
                nodes.append(node("Gather", f"{source} {extra}", name, axis=axis))
            case 6:
                nodes.append(node("Transpose", twin, f"t{number}", perm=[0, 2, 1]))
                nodes.append(node("MatMul", f"{source} t{number}", f"s{number}"))
                nodes.append(node("Softmax", f"s{number}", f"p{number}", axis=int(random.choice([1, 2, 2]))))
                nodes.append(node("MatMul", f"p{number} {source}", name))
            case _:
                nodes.append(node(random.choice(["Add", "Mul", "Max"]), f"{source} {twin}", f"e{number}"))
                nodes.append(node("Tanh", f"e{number}", name))
        shapes[name] = shape
    return nodes, {"x": normal(random, *layouts[0])}, constants


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(minimum_gpu, seed):
    case = random_graph(np.random.default_rng(seed), 7)
    check(case, minimum_gpu, outputs="v6 v3", tolerance=1e-4, family=("hardware", "software")[seed % 2])
