"""Small seeded graphs of the layers that have tuned kernels, and their check against onnxruntime."""

import numpy as np
import onnxruntime

from tests.providers.wgpu.running import PROVIDER, build, execute, node, prepare
from trivium.providers.interface import Effort, Settings


def normal(random, *shape):
    return random.standard_normal(shape).astype(np.float32)


def odd(random, low, high):
    return int(random.integers(low, high + 1))


def dense(random, rows=None, depth=None, columns=None, fed=False):
    """Matmul, bias, ReLU and residual. With `fed`, the weights arrive at run time."""
    rows, depth, columns = (
        rows or odd(random, 2, 70),
        depth or odd(random, 2, 50),
        columns or odd(random, 2, 70),
    )
    feeds = {"x": normal(random, 2, rows, depth), "r": normal(random, 2, rows, columns)}
    weights = {"w": normal(random, depth, columns), "b": normal(random, columns)}
    nodes = [
        node("MatMul", "x w", "p"),
        node("Add", "p b", "q"),
        node("Relu", "q", "s"),
        node("Add", "s r", "y"),
    ]
    return (nodes, feeds | weights, {}) if fed else (nodes, feeds, weights)


def batched(random, depth=None):
    """Broadcast batches, a transposed operand and a transposed result."""
    rows, depth, columns = odd(random, 2, 40), depth or odd(random, 2, 40), odd(random, 2, 40)
    feeds = {"a": normal(random, 2, 3, rows, depth), "b": normal(random, 3, columns, depth)}
    nodes = [
        node("Transpose", "b", "t", perm=[0, 2, 1]),
        node("MatMul", "a t", "p"),
        node("Transpose", "p", "y", perm=[0, 3, 1, 2]),
    ]
    return nodes, feeds, {}


def convolution(random, rank=2, groups=1, channels=None, filters=None, width=None, plain=False):
    channels, filters = channels or odd(random, 2, 6), filters or odd(random, 2, 11)
    window = [3 if plain else odd(random, 2, 3) for _ in range(rank)]
    sizes = [width or odd(random, 7, 13) for _ in range(rank)]
    options = {"pads": [1 if plain else odd(random, 0, 2) for _ in range(2 * rank)], "group": groups}
    if not plain:
        options |= {name: [odd(random, 1, 2) for _ in range(rank)] for name in ("strides", "dilations")}
    weights = {
        "w": normal(random, groups * filters, channels, *window),
        "b": normal(random, groups * filters),
    }
    nodes = [node("Conv", "x w b", "c", **options), node("LeakyRelu", "c", "y")]
    return nodes, {"x": normal(random, 2, groups * channels, *sizes)}, weights


def layer_norm(random, length=None):
    """Decomposed, as older exporters write it, on values far from zero."""
    length = length or odd(random, 33, 300)
    nodes = [
        node("ReduceMean", "x last", "mean"),
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "square"),
        node("ReduceMean", "square last", "variance"),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Div", "centred deviation", "standard"),
        node("Mul", "standard gain", "y"),
    ]
    constants = {
        "last": [-1],
        "two": np.float32(2),
        "epsilon": np.float32(1e-5),
        "gain": normal(random, length),
    }
    return nodes, {"x": normal(random, 3, odd(random, 1, 9), length) + 30}, constants


def softmax(random, axis=-1):
    x = normal(random, 2, odd(random, 33, 70), odd(random, 33, 130)) * 40
    x[0, 0, :3] = -np.inf, np.finfo(np.float32).min, 3e38
    return [node("Softmax", "x", "y", axis=axis)], {"x": x}, {}


def attention(random, keys=None, zeros=True):
    """The first query is wholly masked. With `zeros` its result is 0, as PyTorch exports it; else NaN."""
    queries, keys, width = odd(random, 9, 30), keys or odd(random, 5, 40), odd(random, 3, 9)
    mask = np.where(random.random((queries, keys)) < 0.3, -np.inf, 0).astype(np.float32)
    mask[0], mask[1, :-1], mask[1:, -1] = -np.inf, -np.inf, 0
    feeds = {"q": normal(random, 2, queries, 8) * 9, "k": normal(random, 2, keys, 8), "mask": mask}
    feeds["v"] = normal(random, 2, keys, width)
    nodes = [
        node("Transpose", "k", "t", perm=[0, 2, 1]),
        node("MatMul", "q t", "dots"),
        node("Div", "dots scale", "scaled"),
        node("Add", "scaled mask", "scores"),
        node("Softmax", "scores", "weights"),
        *([node("IsNaN", "weights", "empty"), node("Where", "empty zero weights", "safe")] if zeros else []),
        node("MatMul", "safe v" if zeros else "weights v", "heads"),
        node("Transpose", "heads", "moved", perm=[1, 0, 2]),
        node("Reshape", "moved shape", "y"),
    ]
    return nodes, feeds, {"scale": np.float32(3), "zero": np.float32(0), "shape": [queries, -1]}


def check(case, device, outputs="y", tolerance=2e-5, effort=None, precision=None, **options):
    """Compile and run a case, compare it with onnxruntime, and give the executable."""
    nodes, feeds, constants = case
    proto = build(nodes, feeds, constants, outputs)
    model = prepare(proto, feeds)
    assert PROVIDER.support(device, model) == {}
    settings = Settings(precision, options=tuple(sorted(options.items())))
    executable = PROVIDER.compile(device, model, settings, effort or Effort())
    quiet = onnxruntime.SessionOptions()
    quiet.log_severity_level = 3
    quiet.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(proto.SerializeToString(), quiet).run(None, feeds)
    for found, wanted in zip(execute(executable, model, feeds, device), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale * (wanted.dtype.kind == "f"))
    return executable
