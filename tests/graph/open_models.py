"""Small models with open sizes, written as exporters write them, and seeded random ones."""

import functools
from dataclasses import replace

import numpy as np

from tests.node_cases import node_cases
from trivium.graph.builder import ModelBuilder
from trivium.graph.errors import TriviumError
from trivium.graph.model import Operation, ValueType
from trivium.graph.onnx.load import load, with_any_shape
from trivium.graph.passes.fold import fold

WIDTH = 4
LOWEST = np.array(np.finfo(np.float32).min)


def number(value):
    return np.array(value, np.float32)


def index(value):
    return np.array(value, np.int64)


class Network(ModelBuilder):
    """Its layers map [batch, length, WIDTH] to three axes, of which the last is WIDTH."""

    def __init__(self, seed=0):
        super().__init__(opset=20)
        self.random = np.random.default_rng(seed)
        self.x = self.input("x", ["batch", "length", WIDTH])
        self.mask = self.input("mask", ["batch", "length"], np.int64)
        self.shown = self.add("Cast", self.add("Unsqueeze", self.mask, [2]), to=1)

    def finish(self, *outputs):
        return fold(self.build(*outputs))

    def weights(self, *shape):
        return (self.random.standard_normal(shape) / 2).astype(np.float32)

    def size(self, x, axis):
        return self.add("Shape", x, start=axis, end=axis + 1)

    def places(self, x, axis):
        return self.add("Range", index(0), self.add("Squeeze", self.size(x, axis)), index(1))

    def dense(self, x):
        return self.add("Tanh", self.add("MatMul", x, self.weights(WIDTH, WIDTH)))

    def flat_dense(self, x):
        flat = self.add("Gemm", self.add("Reshape", x, [-1, WIDTH]), self.weights(WIDTH, WIDTH))
        return self.add("Reshape", flat, self.add("Shape", x))

    def normalise(self, x):
        return self.add("LayerNormalization", x, self.weights(WIDTH), epsilon=0.1)

    def masked(self, x):
        return self.add("Mul", x, self.shown)

    def embed_places(self, x, axis=1):
        rows = self.add("Slice", self.weights(64, WIDTH), [0], self.size(x, axis))
        return self.add("Add", x, self.add("Unsqueeze", rows, [1 - axis]))

    def embed_rows(self, x):
        return self.embed_places(x, 0)

    def _attend(self, x, hide):
        def heads(order):
            split = self.add("Reshape", self.dense(x), [0, 0, 2, WIDTH // 2])
            return self.add("Transpose", split, perm=order)

        scores = self.add("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
        mixed = self.add("MatMul", self.add("Softmax", hide(scores), name="softmax"), heads([0, 2, 1, 3]))
        return self.add("Reshape", self.add("Transpose", mixed, perm=[0, 2, 1, 3]), self.add("Shape", x))

    def attend(self, x):
        return self._attend(x, lambda scores: scores)

    def attend_masked(self, x, penalty=LOWEST, axes=(1, 2)):
        shown = self.add("Cast", self.add("Unsqueeze", self.mask, list(axes)), to=1)
        bias = self.add("Mul", self.add("Sub", number(1), shown), penalty)
        return self._attend(x, lambda scores: self.add("Add", scores, bias))

    def attend_weakly_masked(self, x):
        return self.attend_masked(x, number(-3))

    def attend_with_masked_queries(self, x):
        return self.attend_masked(x, axes=(1, 3))

    def attend_causally(self, x, comparison="LessOrEqual"):
        keys = self.places(x, 1)
        visible = self.add(comparison, keys, self.add("Unsqueeze", keys, [1]))
        return self._attend(x, lambda scores: self.add("Where", visible, scores, LOWEST))

    def attend_to_the_future(self, x):
        return self.attend_causally(x, "GreaterOrEqual")

    def attend_strictly_to_the_past(self, x):
        return self.attend_causally(x, "Less")

    def attend_by_triangle(self, x):
        square = self.add("Concat", self.size(x, 1), self.size(x, 1), axis=0)
        filled = self.add("ConstantOfShape", square, value=LOWEST.reshape(1))
        bias = self.add("Trilu", filled, index(self.random.choice([1, 1, 0, 2])))
        return self._attend(x, lambda scores: self.add("Add", scores, bias))

    def attend_by_gathered_mask(self, x):
        rows = self.add("Unsqueeze", self.places(x, 0), [1, 2, 3])
        keys = self.add("Unsqueeze", self.places(x, 1), [0, 1, 2])
        shape = self.add("Shape", self.add("Max", rows, keys))
        pairs = [self.add("Unsqueeze", self.add("Expand", each, shape), [-1]) for each in (rows, keys)]
        shown = self.add("GatherND", self.add("Cast", self.mask, to=9), self.add("Concat", *pairs, axis=-1))
        bias = self.add("Where", shown, number(0), LOWEST)
        return self._attend(x, lambda scores: self.add("Add", scores, bias))

    def convolve(self, x, pads=(1, 1)):
        channels = self.add("Transpose", x, perm=[0, 2, 1])
        result = self.add("Conv", channels, self.weights(WIDTH, WIDTH, 3), pads=pads, name="convolution")
        return self.add("Transpose", result, perm=[0, 2, 1])

    def convolve_causally(self, x):
        return self.convolve(x, (2, 0))

    def convolve_masked(self, x):
        return self.convolve(self.masked(x))

    def centre(self, x, axis=1):
        return self.add("Sub", x, self.add("ReduceMean", x, [axis], name="mean"))

    def centre_rows(self, x):
        return self.centre(x, 0)

    def centre_masked(self, x):
        total, count = (self.add("ReduceSum", each, [1]) for each in (self.masked(x), self.shown))
        return self.add("Sub", x, self.add("Div", total, self.add("Max", count, number(1))))

    def subtract_any_reduction(self, x):
        kind = self.random.choice(["ReduceMax", "ReduceMin", "ReduceSum", "ReduceL2"])
        return self.add("Sub", x, self.add(str(kind), x, [int(self.random.integers(3))]))

    def scale_by_length(self, x):
        return self.add("Div", x, self.add("Cast", self.size(x, 1), to=1), name="scale")

    def accumulate(self, x):
        axis, reverse = self.random.integers(2, size=2)
        return self.add("CumSum", x, index(axis), reverse=int(reverse))

    def add_an_end(self, x):
        axis, place = self.random.integers(2), self.random.integers(-1, 1)
        return self.add("Add", x, self.add("Gather", x, [place], axis=int(axis)))

    def shift(self, x):
        axis, back = (int(each) for each in self.random.integers(2, size=2))
        padded = self.add("Pad", x, [1 - back, back], "", [axis])
        return self.add("Slice", padded, [back], [2**62 if back else -1], [axis])

    def reverse(self, x):
        return self.add("Slice", x, [-1], [-(2**62)], [int(self.random.integers(3))], [-1])

    def scramble(self, x):
        return self.add("Reshape", self.add("Transpose", x, perm=[1, 0, 2]), self.add("Shape", x))

    def double_and_halve(self, x):
        axis = int(self.random.integers(2))
        doubled = self.add("Tile", x, [2 - axis, 1 + axis, 1])
        return self.add("Slice", doubled, [0], [2**62], [axis], [2])

    def quantise(self, x):
        names = [self.fresh("quantised") for _ in range(3)]
        self.append(Operation.make(self.fresh("quantise"), "DynamicQuantizeLinear", [x], names))
        return self.add("DequantizeLinear", *names)


HARMLESS = [
    "dense",
    "flat_dense",
    "normalise",
    "masked",
    "embed_places",
    "attend_masked",
    "attend_causally",
    "attend_by_gathered_mask",
    "convolve_causally",
    "convolve_masked",
    "centre_masked",
]
RISKY = [
    "embed_rows",
    "attend",
    "attend_weakly_masked",
    "attend_with_masked_queries",
    "attend_to_the_future",
    "attend_strictly_to_the_past",
    "attend_by_triangle",
    "convolve",
    "centre",
    "centre_rows",
    "subtract_any_reduction",
    "scale_by_length",
    "accumulate",
    "add_an_end",
    "shift",
    "reverse",
    "scramble",
    "double_and_halve",
    "quantise",
]


def layered(*layers, seed=0):
    network = Network(seed)
    x = network.x
    # Adding the mask ties its sizes to those of x, whatever the layers are.
    x = network.add("Add", x, network.shown)
    for layer in layers:
        x = getattr(network, layer)(x)
    return network.finish(network.add("Identity", x, output="y"))


def random_layers(seed):
    random = np.random.default_rng(seed)
    return [str(each) for each in random.permutation([*random.choice(HARMLESS, 2), RISKY[seed % len(RISKY)]])]


def request(batch, length, seed=0):
    """Each row shows its first token, and some of the others."""
    random = np.random.default_rng([seed, batch, length])
    mask = (random.random((batch, length)) < 0.8).astype(np.int64)
    mask[:, :1] = 1
    return {"x": random.standard_normal((batch, length, WIDTH), np.float32), "mask": mask}


@functools.cache
def opened_node_cases():
    """ONNX's node cases, each with a model in which every size of a float tensor is open, and its feed."""
    found = []
    for case in node_cases().values():
        arrays = {name: value for name, value in case.inputs.items() if isinstance(value, np.ndarray)}
        # Whatever may be a shape, an axis or a scale becomes a constant.
        feed = {name: array for name, array in arrays.items() if array.ndim > 1 and array.dtype.kind == "f"}
        if "expanded" in case.name or len(arrays) < len(case.inputs) or not feed:
            continue
        types = {name: ValueType(array.dtype, (None,) * array.ndim) for name, array in feed.items()}
        values = {name: array for name, array in arrays.items() if name not in feed}
        try:
            model = with_any_shape(load(case.model), feed)
            found.append((case, fold(replace(model, types={**model.types, **types}), values=values), feed))
        except TriviumError:
            continue
    return found
