"""Damaged models, plans and profiles give only success or a `TriviumError`, within time and memory."""

import numpy as np
import pytest

import trivium
from tests.api.kinds import X, plain
from tests.api.mutants import HUGE, PLACES
from tests.graphs import parse
from tests.providers.running import start_python
from trivium.profiles import machine
from trivium.scheduler import loading
from trivium.tuner import footprint


def test_seeded_mutants(gpu):
    counts = {"huge": len(HUGE) * len(PLACES), "models": 100, "operators": 50, "plans": 30, "profiles": 30}
    jobs = [f"{subject}:0:{count}" for subject, count in counts.items()]
    child = start_python("-m", "tests.api.mutants", *jobs, TRIVIUM_DISABLE="isolation")
    output, errors = child.communicate()
    lines = output.splitlines()
    faults = [line for line in lines if not (line.endswith(" ran") or " refused: " in line)]
    assert child.returncode == 0, "\n".join([*faults, errors])
    for subject, count in counts.items():
        ran = [line.endswith(" ran") for line in lines if line.startswith(subject)]
        assert len(ran) == count and 0 < sum(ran) < count


def test_a_tiny_model_cannot_ask_for_a_huge_tensor():
    with pytest.raises(trivium.ModelError, match=r"'tile_1' would compute 't', a float32\[40000, 80000\]"):
        trivium.compile(plain("t = Tile(a, s)  y = ReduceSum(t)", s=np.array([20000, 20000])))


def test_inputs_that_would_exhaust_the_machine_are_refused_and_others_still_run(monkeypatch):
    monkeypatch.setattr(footprint, "memory_capacity", lambda: 10**9)
    graph = trivium.compile(parse("g (float[n, 1] a, float[m] b) => (y) { y = Mul(a, b) }"))
    with pytest.raises(trivium.DeviceError, match=r"of 1 GB, but this machine has 1\.0 GB"):
        graph.run({"a": np.ones((20000, 1), "f"), "b": np.ones(20000, "f")})
    assert graph.run({"a": [[2]], "b": [3]})["y"] == 6


def test_a_loop_that_ends_only_on_real_inputs_is_not_run_on_made_up_ones():
    model = parse(
        """g (float x) => (y) {
        y = Loop(, yes, x) <body = b (int64 i, bool c, float t) => (bool more, float u) {
            u = Sub(t, one)  done = Equal(u, zero)  more = Not(done) }> }""",
        yes=True,
        one=np.float32(1),
        zero=np.float32(0),
    )
    graph = trivium.compile(model, prefer="openvino")
    assert "provisional" in graph.explain() and graph.run({"x": 3})["y"] == 0


def test_lack_of_memory_in_our_own_code_is_a_device_error(monkeypatch):
    def exhaust(*arguments, **options):
        return np.empty(1 << 60, np.uint8)

    monkeypatch.setattr(loading.Loader, "_open", exhaust)
    with pytest.raises(trivium.DeviceError, match="ran out of memory"):
        trivium.compile(plain("y = Neg(a)"))
    graph = trivium.compile(plain("y = Neg(a)", inputs="float[n, 4] x"), background=False)
    with pytest.raises(trivium.DeviceError, match="ran out of memory"):
        graph.run({"x": X})


@pytest.mark.parametrize(
    ("group", "file"), [("0::/pod/app", "pod/memory.max"), ("4:memory:/pod", "memory/memory.limit_in_bytes")]
)
def test_a_containers_memory_limit_is_read(tmp_path, group, file):
    for path, text in [("proc/self/cgroup", group), (f"sys/fs/cgroup/{file}", "1000\n")]:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert list(machine._memory_limits(tmp_path)) == [1000]
    assert 0 < machine.free_memory() < machine.memory_capacity()
