"""Requests go where they are expected to finish first, by an account that all graphs share."""

import threading
from collections import Counter
from concurrent.futures import wait
from contextlib import closing

import pytest

from trivium import DataError, DeviceError
from trivium.partitioner.plan import Plan, Subgraph
from trivium.providers.interface import Device
from trivium.scheduler.dispatcher import Dispatcher, Request
from trivium.scheduler.replicas import Load, Replica, Team
from trivium.scheduler.traffic import TRAFFIC


@pytest.fixture
def gate():
    """Holds every request until it is set, so that assignments depend on no clock."""
    event = threading.Event()
    yield event
    event.set()


def replica(name, hardware, seconds, gate, ran=None):
    plan = Plan((Subgraph(Device(name, "gpu", name, hardware=hardware), ("op",), (), ()),), ())

    def run(inputs):
        assert gate.wait(10)
        if ran is not None:
            ran.append(inputs)
        return name

    return Replica(run, lambda: plan, 1, seconds)


def submit(dispatcher, replicas, count):
    team = Team(tuple(replicas))
    return [dispatcher.submit(Request(number, lambda: team)) for number in range(count)]


def test_work_is_shared_in_proportion_to_speed(gate):
    replicas = [replica(name, name, seconds, gate) for name, seconds in (("a", 6), ("b", 2), ("c", 1))]
    with closing(Dispatcher(Load())) as dispatcher:
        futures = submit(dispatcher, replicas, 10)
        gate.set()
        assert Counter(future.result() for future in futures) == {"a": 1, "b": 3, "c": 6}


def test_replicas_on_the_same_hardware_are_not_counted_twice(gate):
    replicas = [replica("fast", "chip", 1, gate), replica("slow", "chip", 2, gate)]
    with closing(Dispatcher(Load())) as dispatcher:
        futures = submit(dispatcher, replicas, 5)
        gate.set()
        assert {future.result() for future in futures} == {"fast"}


def test_another_graphs_load_turns_requests_away_and_is_forgotten_when_done(gate):
    load = Load()
    with closing(Dispatcher(load)) as first, closing(Dispatcher(load)) as second:
        theirs = submit(first, [replica("theirs", "gpu", 10, gate)], 2)
        ours = submit(second, [replica("gpu", "gpu", 1, gate), replica("npu", "npu", 2, gate)], 4)
        gate.set()
        assert [future.result() for future in (*theirs, *ours)] == ["theirs"] * 2 + ["npu"] * 4
    assert all(each.owed == each.requests == 0 for each in load.hardware.values())


def test_a_replica_that_turned_slow_is_trusted_again_after_a_while(gate):
    slow = replica("slow", "gpu", 0.01, gate)
    for _ in range(20):
        slow.observe(1.0)
    team = Team((slow, replica("other", "npu", 0.02, gate)))
    assert Load().soonest(team) is not slow
    assert slow.expected_pace(float("inf")) == 0.01
    assert Load().soonest(team) is slow


def test_cancelled_requests_do_not_run(gate):
    ran, load = [], Load()
    with closing(Dispatcher(load)) as dispatcher:
        futures = submit(dispatcher, [replica("a", "a", 1, gate, ran)], 6)
        assert all(futures[number].cancel() for number in (1, 2, 4))
        gate.set()
        futures[-1].result()
    assert ran == [0, 3, 5]
    assert load.hardware["a"].requests == 0


def test_nothing_hangs_when_the_process_may_start_no_more_threads(gate, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    staffed, unstaffed = replica("a", "a", 1, gate), replica("b", "b", 1, gate)
    staffed.width = 3
    with closing(Dispatcher(Load())) as dispatcher:
        futures = submit(dispatcher, [staffed], 1)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        futures += submit(dispatcher, [staffed], 8)
        (refused,) = submit(dispatcher, [unstaffed], 1)
        gate.set()
        assert [future.result(10) for future in futures] == ["a"] * 9
        assert isinstance(refused.exception(10), DeviceError)


def test_a_pause_holds_requests_back_and_closing_fails_them(gate):
    gate.set()
    dispatcher = Dispatcher(Load())
    with TRAFFIC.held():
        futures = submit(dispatcher, [replica("a", "a", 1, gate)], 5)
        (closer := threading.Thread(target=dispatcher.close)).start()
        wait(futures, 10)
    closer.join()
    assert all(isinstance(future.exception(), DataError) for future in futures)
    assert dispatcher.is_idle
