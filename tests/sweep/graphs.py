"""Seeded random graphs, compiled on ordinary samples and then run on inputs unlike them.

An answer must be within the graph's tolerance of float64, or come with a warning.

    python -m tests.sweep.graphs openvino:cpu --count 1000
"""

import argparse
import collections
import re
import sys
import warnings

import numpy as np

import trivium
from tests.inspecting import settle
from tests.sweep.cases import Trial, declared, from_text
from tests.sweep.operators import REFUSED, RIGHT, UNDEFINED
from tests.sweep.truth import NoTruth, Truth, fault
from tests.sweep.values import hard_floats
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold

DEVICES = ("onnxruntime:cpu", "onnxruntime:webgpu", "openvino:cpu", "openvino:npu", "wgpu:0", "numpy:cpu")
WARNED = "warned"
SHAPE = (2, 8, 16)
_REQUESTS = 3

# Each keeps the shape. `A` and `B` are earlier values, `Y` is the result, and `T`, `U` and `V` are its own.
STEPS = [
    *(
        f"Y = {name}(A)"
        for names in (
            "Abs Atan Ceil Celu Cos Elu Erf Floor Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax",
            "LpNormalization Mish Neg Relu Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Tanh",
        )
        for name in names.split()
    ),
    *(f"Y = {name}(A, B)" for name in ("Add", "Add", "Sub", "Mul", "Max", "Min")),
    *(f"Y = {name}(A, #{x})" for name in ("Add", "Sub", "Mul", "Div") for x in (0.5, 3.0, 41.0, 1000.0)),
    "Y = Add(A, @(16))",
    "Y = Mul(A, @(8, 1))",
    "Y = PRelu(A, @(16))",
    "Y = Clip(A, #-1.0, #6.0)",
    "Y = MatMul(A, @(16, 16))",
    "Y = MatMul(A, @(16, 16))",
    "Y = Conv<pads = [1, 1]>(A, @(8, 8, 3), @(8))",
    "Y = Conv<group = 8, pads = [2, 0]>(A, @(8, 1, 3))",
    "Y = ConvTranspose<pads = [1, 1]>(A, @(8, 8, 3))",
    "Y = MaxPool<kernel_shape = [3], pads = [1, 1]>(A)",
    "Y = AveragePool<kernel_shape = [3], pads = [1, 1]>(A)",
    "Y = LayerNormalization(A, @(16), @(16))",
    "Y = InstanceNormalization(A, @(8), @(8))",
    "Y = BatchNormalization(A, @(8), @(8), @(8), @+(8))",
    "Y = CumSum(A, last)",
    "Y = Gather<axis = 1>(A, #[7, 0, 0, 3, -1, 2, 5, 1])",
    "Y = Mod<fmod = 1>(A, #7.0)",
    "T = Div(A, #7.0) Y = Floor(T)",
    "T = Softplus(A) Y = Log(T)",
    "T = Sigmoid(A) Y = Log(T)",
    "T = Sigmoid(A) Y = Mul(A, T)",
    "T = Abs(A) Y = Sqrt(T)",
    "T = Abs(A) U = Neg(T) Y = Exp(U)",
    "T = Abs(B) U = Add(T, #0.5) Y = Div(A, U)",
    "T = Greater(A, B) Y = Where(T, A, #0.25)",
    "T = ReduceMean(A, #[-1]) Y = Sub(B, T)",
    "T = ReduceMax(A, #[1]) Y = Add(B, T)",
    "T = ReduceL2(A, #[2]) U = Max(T, #1e-12) Y = Div(A, U)",
    "T = Transpose<perm = [0, 2, 1]>(B) U = MatMul(A, T) V = Softmax(U) Y = MatMul(V, B)",
    "T = Slice(A, #[0], #[8], #[2]) U = Slice(B, #[8], #[16], #[2]) Y = Concat<axis = 2>(U, T)",
    "T = Pad(A, #[0, 0, 2, 0, 0, 0]) Y = Slice(T, #[0], #[16], #[2])",
    "T = Clip(A, #-999.0, #999.0) U = Cast<to = 6>(T) Y = Cast<to = 1>(U)",
    "T = QuantizeLinear(A, #0.05, #u128) Y = DequantizeLinear(T, #0.05, #u128)",
    "T = DequantizeLinear<axis = 1>(@s(16, 16), @+(16)) Y = MatMul(A, T)",
]


def random_graph(seed):
    """The model with its ordinary sample, and inputs unlike that. One graph in three has an open batch."""
    random = np.random.default_rng(seed)
    values, lines, count = ["x", "r"], ["last = Constant<value_int = -1>()"], int(random.integers(2, 9))
    for index in range(count):
        result = "y" if index == count - 1 else f"v{index}"
        own = {"A": values[-1] if index else "x", "B": random.choice(values), "Y": result}
        own |= {letter: f"{letter.lower()}_{index}" for letter in "TUV"}
        step = STEPS[random.integers(len(STEPS))]
        lines.append(re.sub(r"\b[ABTUVY]\b", lambda match, own=own: own[match[0]], step))
        values.append(result)
    proto, inputs = from_text(" ".join(lines), random)
    sample = {name: random.standard_normal(SHAPE, np.float32) for name in inputs}
    trial, batches = declared(proto, sample), [SHAPE[0]] * _REQUESTS
    if seed % 3 == 2:
        batches = random.integers(1, 4, _REQUESTS)
        for value in proto.graph.input:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return trial, [{name: hard_floats(random, (batch, *SHAPE[1:])) for name in inputs} for batch in batches]


def verdicts(device, seed):
    """For each request `RIGHT`, `WARNED`, `REFUSED`, `UNDEFINED`, or what is wrong."""
    trial, requests = random_graph(seed)
    is_half = device.endswith("npu")
    emulate = not device.endswith("cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        graph = trivium.compile(trial.proto, samples=[trial.feeds], prefer=device, emulate=emulate, budget=0)
        for feed in requests:
            try:
                model = fold(load(trial.proto), {name: x.shape for name, x in feed.items()})
                (answer,) = Truth(model).answers(feed)
                if is_half:
                    answer = _with_half_play(model, feed, answer)
                problem = fault(graph.run(feed)["y"], answer, 1e-2 if is_half else 1e-4, by_element=False)
            except NoTruth:
                yield UNDEFINED
            except trivium.UnsupportedError:
                yield REFUSED
            else:
                # Only a warning that came with the answer, or before it, counts.
                is_warned = any("Trivium" in str(x.message) or "amplifies" in str(x.message) for x in caught)
                yield (
                    RIGHT if not problem else WARNED if is_warned else f"{problem} | {Trial(trial.proto, {})}"
                )
            settle()


def _with_half_play(model, feed, answer):
    """Within its range, a float16 device may be out by its own roundings. Beyond it, it must not answer."""
    try:
        return Truth(model, np.float16).answers(feed)[0]
    except NoTruth:
        return answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=DEVICES)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    arguments, wrong = parser.parse_args(), 0
    for device in arguments.devices:
        counts = collections.Counter()
        for seed in range(arguments.first, arguments.first + arguments.count):
            for verdict in verdicts(device, seed):
                is_fault = verdict not in (RIGHT, WARNED, REFUSED, UNDEFINED)
                counts["wrong" if is_fault else verdict] += 1
                if is_fault:
                    print(f"graph {seed} {device} | {verdict}", flush=True)
        print(device, f"{arguments.count} graphs, answers:", dict(counts), flush=True)
        wrong += counts["wrong"]
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
