"""Seeded random operations, and running one on both wgpu and onnxruntime."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.helper
import onnx.numpy_helper

from tests.providers.wgpu.running import PROVIDER, run
from trivium.graph.errors import UnsupportedError
from trivium.graph.onnx.load import load
from trivium.graph.passes.extract import extract
from trivium.graph.passes.fold import fold

EXTREMES = [0.0, -0.0, 1e-30, -1e-30, 100.0, -100.0, 1e30, -1e30, np.inf, -np.inf, np.nan]


@dataclass(frozen=True)
class Fixed:
    """An input that is a constant of the model."""

    array: np.ndarray


def fixed(values, dtype=np.int64):
    return Fixed(np.asarray(values, dtype))


class Draw:
    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)

    def integer(self, low, high):
        """Both ends are included."""
        return int(self.random.integers(low, high + 1))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self.integer(0, 1)

    def maybe(self, value):
        return self.pick(value, None)

    def weight(self, array):
        return self.pick(array, Fixed(array))

    def shape(self, least=1, most=4, empty=False):
        sizes = [self.pick(1, 2, 3, 4, 5, 7, 9) for _ in range(self.integer(least, most))]
        if empty and sizes and not self.integer(0, 4):
            sizes[self.integer(0, len(sizes) - 1)] = 0
        return sizes

    def broadcast(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(size, size, 1) for size in shape[self.integer(0, len(shape)) :]]

    def axis(self, shape):
        return self.integer(-len(shape), len(shape) - 1)

    def axes(self, shape, least=1):
        chosen = self.random.permutation(len(shape))[: self.integer(least, len(shape))]
        return [int(axis) - len(shape) * self.flag() for axis in chosen]

    def dtype(self, names="float32 float16 bool int8 uint8 int16 int32 int64 float64"):
        return np.dtype(self.pick(*names.split()))

    def array(self, shape, dtype=np.float32, extreme=False):
        """Integers are small unless `extreme`; then floats are sprinkled with huge values and NaN."""
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            low, high = (limits.min, limits.max) if extreme else (max(limits.min, -9), 9)
            return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))
        values = self.random.standard_normal(shape)
        if extreme:
            values = np.where(self.random.random(shape) < 0.4, self.random.choice(EXTREMES, shape), values)
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype)

    def indices(self, shape, extent, dtype=np.int64):
        return np.asarray(self.random.integers(-np.asarray(extent), extent, shape), dtype)


class Case:
    """One operation. An input is an array or a `Fixed` one. Whatever is `None` is left out."""

    def __init__(self, op_type, *inputs, outputs=1, opset=23, slack=0, **attributes):
        """`slack` is how far an integer result may be out, where the engines round in another order."""
        self.slack = slack
        domain, _, op_type = op_type.rpartition(".")
        inputs = list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        names = ["" if each is None else f"x{at}" for at, each in enumerate(inputs)]
        named = list(zip(names, inputs, strict=True))
        self.feeds = {name: each for name, each in named if isinstance(each, np.ndarray)}
        results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(op_type, names, results, domain=domain, **attributes)],
            "case",
            [describe(name, each) for name, each in self.feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in results if name],
            [
                onnx.numpy_helper.from_array(each.array, name)
                for name, each in named
                if isinstance(each, Fixed)
            ],
        )
        opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
        self.proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11)
        shown = [
            each and each.array.tolist() if isinstance(each, Fixed) and each.array.size < 9 else None
            for each in inputs
        ]
        arrays = [getattr(each, "array", each) for each in inputs]
        described = [
            value or (x if x is None else f"{x.dtype}{list(x.shape)}")
            for value, x in zip(shown, arrays, strict=True)
        ]
        self.text = (
            f"{op_type}-{opset} {described} { ({k: v for k, v in attributes.items() if v is not None}) }"
        )

    def reference(self):
        return reference(self.proto, self.feeds)

    def run(self, device, like=()):
        """`like` gives the outputs' types, as an exporter would declare them."""
        for value, array in zip(self.proto.graph.output, like, strict=False):
            value.CopyFrom(describe(value.name, array))
        model = fold(load(self.proto))
        if refusals := PROVIDER.support(device, model):
            raise UnsupportedError(*refusals.values())
        values = {**self.feeds, **model.constants}
        if model.operations:
            part = extract(model, model.operations)
            values.update(zip(part.outputs, run(part, self.feeds, device), strict=True))
        return [values[name] for name in model.outputs]

    def check(self, device, expected=None):
        expected = self.reference() if expected is None else expected
        self.compare(self.run(device, expected), expected)

    def compare(self, found, expected, remark=""):
        text = f"{self.text} {remark}"
        for actual, wanted in zip(found, expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), text
            if wanted.dtype.kind == "f":
                tolerance = 4e-3 if wanted.dtype == np.float16 else 2e-5
                scale = np.abs(wanted[np.abs(wanted.astype(np.float64)) < 50]).max(initial=0.1)
                np.testing.assert_allclose(actual, wanted, tolerance, tolerance * scale, err_msg=text)
            elif self.slack:
                np.testing.assert_allclose(actual.astype(int), wanted, 0, self.slack, err_msg=text)
            else:
                np.testing.assert_array_equal(actual, wanted, text)


def reference(proto, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def describe(name, array):
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )
