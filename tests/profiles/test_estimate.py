"""Counting work, estimating its time, and sharing out measured time."""

import math
from dataclasses import replace

import numpy as np
import onnx.defs
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trivium.graph.model import Model, Operation, ValueType
from trivium.profiles.estimate import apportion, default_profile, estimate, work
from trivium.profiles.profile import OPERATOR_CLASSES
from trivium.providers.interface import Device

CPU = default_profile(Device("engine:cpu", "cpu", "engine"))
LAST_RESORT = default_profile(Device("slow:cpu", "cpu", "slow", role="last-resort"))
OP_TYPES = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
make = Operation.make


def build(operations, shapes, outputs=None, constants=None):
    """Values whose names start with `w` are weights."""
    constants = dict(constants or {})
    constants |= {name: np.broadcast_to(np.float32(0), shapes[name]) for name in shapes if name[0] == "w"}
    types = {name: ValueType(np.dtype(np.float32), shape) for name, shape in shapes.items()}
    types |= {name: ValueType.of(array) for name, array in constants.items()}
    written = {name for operation in operations for name in operation.writes}
    inputs = tuple(name for name in shapes if name not in written and name not in constants)
    return Model(tuple(operations), inputs, outputs or operations[-1].outputs, types, constants, {"": 21})


def work_of(op_type, inputs, output, **attributes):
    shapes = {f"x{at}": shape for at, shape in enumerate(inputs)}
    operation = make("only", op_type, list(shapes), ["y"], **attributes)
    return work(build([operation], shapes | {"y": output}), operation)


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "operator_class", "products"),
    [
        ("Conv", [(1, 3, 224, 224), (64, 3, 7, 7)], (1, 64, 112, 112), "convolution", 118_013_952),
        ("Conv", [(1, 8, 10, 10), (8, 1, 3, 3)], (1, 8, 10, 10), "depthwise", 7200),
        ("Conv", [(1, 1, 10), (8, 1, 3)], (1, 8, 8), "convolution", 192),
        ("ConvTranspose", [(1, 8, 10), (8, 4, 2)], (1, 4, 20), "convolution", 640),
        ("QLinearConv", [(1, 2, 5), (), (), (4, 2, 1)], (1, 4, 5), "quantized", 40),
        ("MatMul", [(6, 2, 3), (3, 5)], (6, 2, 5), "matmul", 180),
        ("MatMul", [(3,), (3,)], (), "matmul", 3),
        ("MatMulInteger", [(2, 3), (3, 5)], (2, 5), "quantized", 30),
        ("Gemm", [(3, 2), (5, 3)], (2, 5), "matmul", 30),
        ("LSTM", [(7, 2, 3), (1, 20, 3), (1, 20, 5)], (7, 1, 2, 5), "matmul", 7 * 2 * 160),
        ("Attention", [(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4)], (1, 2, 3, 4), "matmul", 240),
    ],
)
def test_products_are_counted(op_type, inputs, output, operator_class, products):
    assert work_of(op_type, inputs, output)[:2] == (operator_class, 2 * products)


def test_einsum_counts_as_the_matmul_that_it_is():
    counted = work_of("Einsum", [(6, 2, 3), (6, 3, 5)], (6, 2, 5), equation="...ij, ...jk -> ...ik")
    assert counted == work_of("MatMul", [(6, 2, 3), (6, 3, 5)], (6, 2, 5))


def test_bytes_are_those_touched():
    assert work_of("Add", [(10, 10), (10,)], (10, 10)).nbytes == 840
    assert work_of("Gather", [(30_000, 10), (2,)], (2, 10)).nbytes == 160
    assert work_of("Reshape", [(10, 10), (1,)], (100,)).nbytes == 0
    assert work_of("NeverHeardOf", [(10, 10)], None).nbytes == 800


def test_open_lengths_follow_strides():
    operations = [
        make("up", "ConvTranspose", ["x", "w1"], ["a"], strides=[8]),
        make("relu", "Relu", ["a"], ["b"]),
        make("late", "Conv", ["b", "w2"], ["y"]),
        make("early", "Conv", ["x", "w2"], ["z"]),
    ]
    shapes = {"x": ("batch", 4, "length"), "a": (None, 4, None), "b": None, "y": None, "z": None}
    model = build(operations, shapes | {"w1": (4, 4, 8), "w2": (4, 4, 3)})
    assert work(model, operations[2]).arithmetic == 8 * work(model, operations[3]).arithmetic > 0


def test_guessed_sizes_do_not_multiply_along_a_model():
    operations, shapes = [], {"x0": ("batch", "length", 64)}
    for at in range(10):
        operations += [
            make(f"turn{at}", "Transpose", [f"x{at}"], [f"t{at}"]),
            make(f"fold{at}", "Reshape", [f"t{at}", "target"], [f"r{at}"]),
            make(f"add{at}", "Add", [f"x{at}", f"r{at}"], [f"x{at + 1}"]),
        ]
        shapes |= {f"t{at}": None, f"r{at}": (None, None, None, None), f"x{at + 1}": None}
    model = build(operations, shapes | {"target": (4,)})
    assert work(model, operations[-1]).nbytes < 3 * work(model, operations[0]).nbytes * 2


def test_a_loop_costs_its_body_times_its_trips():
    body = onnx.parser.parse_graph(
        "body (int64 i, bool go, float[1,512] h) => (bool go, float[1,512] next) { next = MatMul(h, w) }"
    )
    loop = replace(make("loop", "Loop", ["trips", "", "x"], ["y"], body=body), captures=("w",))

    def arithmetic(trips):
        shapes = {"x": (1, 512), "y": (1, 512), "w": (512, 512)}
        return work(build([loop], shapes, constants={"trips": np.array(trips)}), loop).arithmetic

    assert arithmetic(10) == 10 * 2 * 512 * 512
    assert 0 < arithmetic(2**63 - 1) < arithmetic(1000)


@settings(max_examples=30)
@given(
    st.lists(
        st.none() | st.lists(st.sampled_from([0, 1, 3, 2**62, "n", None]), max_size=4).map(tuple),
        min_size=1,
        max_size=5,
    )
)
def test_every_operator_has_a_finite_positive_cost_whatever_its_shapes(shapes):
    inputs = {f"x{at}": shape for at, shape in enumerate(shapes[1:])}
    operations = [make(op_type, op_type, list(inputs), [f"y{op_type}"]) for op_type in OP_TYPES]
    seconds = estimate(build(operations, inputs | {f"y{name}": shapes[0] for name in OP_TYPES}), CPU)
    assert list(seconds) == OP_TYPES
    assert all(0 < each < math.inf for each in seconds.values())


def test_what_engines_fuse_is_nearly_free():
    operations = [make("conv", "Conv", ["x", "w"], ["a"]), make("relu", "Relu", ["a"], ["y"])]
    shapes = dict.fromkeys("xay", (1, 64, 56, 56)) | {"w": (64, 64, 1, 1)}
    fusable, exposed = build(operations, shapes), build(operations, shapes, outputs=("a", "y"))
    assert estimate(fusable, CPU)["relu"] < estimate(exposed, CPU)["relu"] / 5
    assert estimate(fusable, LAST_RESORT) == estimate(exposed, LAST_RESORT)


def test_a_matrix_times_a_vector_is_bound_by_its_weights():
    shapes = {"x": (1, 4096), "w": (4096, 4096), "y": (1, 4096)}
    seconds = estimate(build([make("only", "MatMul", ["x", "w"], ["y"])], shapes), CPU)["only"]
    assert seconds == pytest.approx(4 * 4096**2 / CPU.throughput["weights"], rel=0.05)


def test_priors_never_favour_a_stand_in_or_the_last_resort():
    slow = [LAST_RESORT]
    for kind in ("gpu", "npu"):
        device = Device(f"engine:{kind}", kind, "engine", space=kind)
        slow.append(default_profile(replace(device, emulated=True)))
        real = default_profile(device)
        assert real.throughput["matmul"] > default_profile(CPU.device, 1).throughput["matmul"]
        assert real.upload.latency > 0
        assert not real.measured
    assert CPU.upload is CPU.download is None
    assert all(each.throughput[name] < CPU.throughput[name] for each in slow for name in OPERATOR_CLASSES)


def test_without_timers_the_estimates_are_scaled():
    assert apportion(8.0, None, {"a": 1.0, "b": 3.0}) == {"a": 2.0, "b": 6.0}
    assert apportion(8.0, {"elsewhere": 1.0}, {"a": 0.0, "b": 0.0}) == {"a": 4.0, "b": 4.0}


@pytest.mark.parametrize("timed", ["conv", "relu"])
def test_a_fused_group_shares_its_timer_whichever_member_it_names(timed):
    estimates = {"pool": 10.0, "conv": 9.0, "relu": 1.0, "softmax": 10.0}
    shares = apportion(20.0, {"pool": 10.0, timed: 20.0, "softmax": 10.0}, estimates)
    assert shares == pytest.approx({"pool": 5.0, "conv": 9.0, "relu": 1.0, "softmax": 5.0})


SECONDS = st.dictionaries(st.sampled_from("abcdefgh"), st.just(0.0) | st.floats(1e-9, 10))


@given(st.floats(1e-9, 10), SECONDS, SECONDS.filter(bool))
def test_shares_add_up_to_the_total(total, timers, estimates):
    shares = apportion(total, timers, estimates)
    assert list(shares) == list(estimates)
    assert min(shares.values()) >= 0
    assert sum(shares.values()) == pytest.approx(total)
