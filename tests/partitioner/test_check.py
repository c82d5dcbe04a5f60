"""The checker accepts a plan written by hand, and names each way of spoiling it."""

from dataclasses import replace

import pytest

from tests.partitioner.problems import CPU, GPU, NPU, problem_of, task
from trivium.graph.errors import DataError
from trivium.partitioner.check import check_plan
from trivium.partitioner.plan import Plan, Subgraph, Transfer
from trivium.providers.interface import HOST

PROBLEM = problem_of(
    task("a", "x", "w", gpu=1),
    task("b", "a", "w", gpu=1),
    task("c", "a b", npu=1),
    devices=(CPU, replace(GPU, memory=102), NPU),
    nbytes={"w": 100},
)
FIRST = Subgraph(GPU, ("a", "b"), ("x",), ("a", "b"))
SECOND = Subgraph(NPU, ("c",), ("a", "b"), ("c",))
ROUTES = [
    ("x", HOST, "gpu"),
    ("a", "gpu", HOST),
    ("a", HOST, "npu"),
    ("b", "gpu", HOST),
    ("b", HOST, "npu"),
    ("c", "npu", HOST),
]


def plan(subgraphs=(FIRST, SECOND), routes=ROUTES, nbytes=1):
    return Plan(tuple(subgraphs), tuple(Transfer(*route, nbytes) for route in routes))


def first(**changes):
    return plan([replace(FIRST, **changes), SECOND])


def test_a_valid_plan_passes_until_memory_is_one_byte_short():
    check_plan(PROBLEM, plan())
    with pytest.raises(
        DataError, match=r"\(memory\): 'gpu' would hold 100 bytes of weights and 2 of tensors"
    ):
        check_plan(replace(PROBLEM, devices=(replace(GPU, memory=101), NPU)), plan())


def test_an_uncuttable_tensor_may_not_cross():
    with pytest.raises(DataError, match="'b' has no known type"):
        check_plan(replace(PROBLEM, uncuttable=frozenset("b")), plan())


@pytest.mark.parametrize(
    ("spoiled", "fault", "named"),
    [
        (plan([FIRST]), "coverage", "'c'"),
        (plan([FIRST, SECOND, SECOND]), "coverage", "'c' more than once"),
        (plan([FIRST, SECOND, Subgraph(CPU, (), (), ())]), "coverage", "subgraph 2 is empty"),
        (first(operations=("a", "b", "z")), "coverage", "'z'"),
        (first(device=CPU), "support", "'cpu' cannot run 'a', 'b'"),
        (first(device=replace(GPU, id="tpu")), "support", "'tpu'"),
        (plan([SECOND, FIRST]), "order", "'c' in subgraph 0"),
        (first(operations=("b", "a")), "order", "'b' in subgraph 0"),
        (first(inputs=()), "boundaries", "lack 'x'"),
        (first(inputs=("x", "w")), "boundaries", "should not have 'w'"),
        (first(outputs=("b",)), "boundaries", "lack 'a'"),
        (first(outputs=("b", "a")), "boundaries", "should be 'a', 'b'"),
        (plan(routes=ROUTES[1:]), "missing transfer", "'x' to 'gpu'"),
        (plan(routes=ROUTES[:-1]), "missing transfer", "'c' to 'host'"),
        (plan(routes=ROUTES[::-1]), "missing transfer", "before it is in 'host'"),
        (plan(routes=[*ROUTES, ROUTES[2]]), "duplicate transfer", "'a'"),
        (plan(routes=[*ROUTES, ("x", HOST, "npu")]), "needless transfer", "'x'"),
        (plan(routes=[*ROUTES, ("w", HOST, "gpu")]), "needless transfer", "'w'"),
        (plan(routes=[("a", "gpu", "npu"), *ROUTES]), "transfer route", "'a'"),
        (plan(nbytes=2), "transfer size", "'x'"),
    ],
)
def test_each_fault_is_named(spoiled, fault, named):
    with pytest.raises(DataError, match=rf"\({fault}\).*{named}"):
        check_plan(PROBLEM, spoiled)
