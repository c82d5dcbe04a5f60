"""Isolated devices: the same answers from a child process, whose crash or hang is only a `DeviceError`."""

import dataclasses
import gc
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tests.providers.running import DictionaryStore, compiled, find, normal, parse
from tests.providers.test_isolation import MODEL, eventually, faulty, is_gone
from trivium.graph.errors import DataError, DeviceError
from trivium.graph.model import ValueType
from trivium.providers import registry
from trivium.providers.interface import Effort, Settings
from trivium.providers.isolation import proxy, supervisor
from trivium.providers.isolation.shared import Pool
from trivium.providers.refusal import RefusedValuesError

LAYER = parse("(float[4, 32] x, float[32] b) => (y, z) { y = MatMul(x, w) z = Add(y, b) }", w=normal(32, 32))


def isolated(device):
    return dataclasses.replace(device, isolated=True)


@pytest.fixture(autouse=True)
def _no_child_is_left():
    yield
    while proxy._children:
        proxy._children.popitem()[1].stop()


@pytest.fixture
def echo(pid_file):
    return compiled(faulty("by value", isolated=True), MODEL)


def test_every_kind_of_value_comes_back_whole_and_the_callers_own(echo):
    values = [
        normal(3, 5).T,
        np.array(7, np.int64),
        np.zeros((0, 3), np.float16),
        normal(5).astype(ml_dtypes.bfloat16),
        np.array([["naïve", ""]], object),
        [normal(2), normal(3)],
        None,
        normal(1 << 20),
    ]
    # The first result is too large for the memory that was set aside, and takes another way back.
    first, second = echo(*values), echo(*values)
    echo(*(normal(1 << 20, seed=1),) * 2)
    for outputs in (first, second):
        np.testing.assert_equal(outputs, values)
        for output, value in zip(outputs[:5], values, strict=False):
            assert (output.dtype, output.shape) == (value.dtype, value.shape)
            assert output.flags.writeable and output.flags.c_contiguous


@pytest.mark.parametrize("which", ["gpu", "npu"])
def test_many_threads_get_what_the_device_gives_in_this_process(which, request):
    device = request.getfixturevalue("gpu") if which == "gpu" else find("openvino:npu")[0]
    here, there = compiled(device, LAYER), compiled(isolated(device), LAYER)
    feeds = [(normal(4, 32, seed=seed), normal(32, seed=seed)) for seed in range(40)]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal(list(pool.map(lambda x: there(*x), feeds)), [here(*x) for x in feeds])


def test_buffers_keep_their_order_their_checks_and_a_bound_on_memory():
    device = isolated(find("openvino:npu")[0])
    provider, store = registry.provider_of(device), DictionaryStore()
    memory = provider.memory(device)
    buffer, array = (
        memory.allocate(ValueType(np.dtype(np.float32), (1 << 16,))),
        np.zeros(1 << 16, np.float32),
    )
    assert not memory.download(buffer).any()
    for value in range(1000):
        array[:] = value
        memory.upload(array, buffer)
    array[:] = -1
    assert (memory.download(buffer) == 999).all() and buffer.child.pool._offset == 0
    with pytest.raises(DataError, match="does not fit"):
        memory.upload(array[1:], buffer)
    provider.compile(device, LAYER, Settings(), Effort()).remember(store, "key")
    assert len(store.entries) == 1
    # The engine counts whole microseconds, and a fast CPU needs less than one for the small layer.
    large = parse("(float[256, 256] x) => (y) { y = MatMul(x, w) }", w=normal(256, 256))
    assert provider.time_operations(device, large, Settings(), [normal(256, 256)])

    buffer.child.stop()
    executable = provider.compile(device, LAYER, Settings(), Effort())
    with pytest.raises(DeviceError, match="opened again"):
        executable.bind([buffer], [])


@pytest.mark.parametrize(
    ("fault", "words"),
    [("abort", "crashed its process"), ("hang", "did not finish in 1 s"), ("lose", "reset")],
)
def test_after_a_fault_the_next_compile_gets_a_new_process(pid_file, monkeypatch, fault, words):
    monkeypatch.setenv("TRIVIUM_RUN_TIMEOUT", "1")
    run = compiled(faulty("by value", isolated=True), MODEL)
    with pytest.raises(DeviceError, match=words):
        run(fault)
    assert is_gone(pid_file)
    with pytest.raises(DeviceError, match=words):
        run("fine")
    assert compiled(faulty("by value", isolated=True), MODEL)("fine") == ["fine"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_in_a_run_leaves_the_child_in_use(echo):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            echo("slow", normal(9))
    finally:
        signal.signal(signal.SIGINT, previous)
    np.testing.assert_equal(echo(normal(9, seed=1)), [normal(9, seed=1)])
    (child,) = proxy._children.values()
    assert eventually(lambda: not child._calls)


def test_a_refusal_or_a_lack_of_memory_costs_only_that_request(echo):
    with pytest.raises(RefusedValuesError, match="not these"):
        echo("refuse")
    with pytest.raises(DeviceError, match="out of memory"):
        echo("out of memory")
    assert echo("fine") == ["fine"]


def test_the_child_stays_while_it_holds_a_subgraph_and_no_longer(pid_file, monkeypatch):
    monkeypatch.setattr(supervisor, "_IDLE_SECONDS", 0.2)
    run = compiled(faulty("by value", isolated=True), MODEL)
    (child,) = proxy._children.values()
    assert not child._gone.wait(0.6) and run("fine") == ["fine"]
    del run
    gc.collect()
    assert eventually(lambda: is_gone(pid_file))


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_process_neither_uses_nor_ends_its_parents_child(echo):
    if (pid := os.fork()) == 0:
        try:
            echo(normal(3))
        except DeviceError as error:
            supervisor._stop_all()
            os._exit(int("forked" not in str(error)))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0 and echo("fine") == ["fine"]


def test_regions_that_are_lent_never_overlap():
    pool, random, lent = Pool(), np.random.default_rng(0), []
    for _ in range(300):
        if lent and random.random() < 0.45:
            pool.give_back(lent.pop(random.integers(len(lent))))
        else:
            size = int(2 ** random.uniform(0, 27.5))
            lent.append(pool.borrow(size))
            assert len(pool.view(lent[-1])) >= size
        spans = sorted((offset + start, offset + start + size) for offset, _, start, size in lent)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
