"""The driver's side of a cluster, with made-up workers in place of actors."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from trivium import DataError, DeviceError
from trivium.cluster import dispatch
from trivium.cluster.dispatch import Dispatcher
from trivium.cluster.fleet import Fleet
from trivium.cluster.lane import Hop, Lane


class MadeUpMember:
    """Answers a request only when the test does."""

    is_ready, is_silent, failure, depth, patience, replaced = True, False, None, 4, 0.0, False

    def __init__(self):
        self.lost, self.sent = asyncio.get_running_loop().create_future(), []

    def submit(self, method, feed):
        self.sent.append(result := Future())
        result.set_running_or_notify_cancel()
        return None, SimpleNamespace(future=lambda: result)

    async def watch(self, changed):
        self.changed = changed

    def replace(self, cause):
        self.replaced = True


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_a_cancelled_request_keeps_its_place_until_the_worker_is_done_with_it():
    async def main():
        member = MadeUpMember()
        dispatcher = Dispatcher([Lane([Hop(member)])])
        for _ in range(3 * dispatcher.capacity):
            impatient = asyncio.create_task(dispatcher.answer({}))
            await settle()
            impatient.cancel()
        patient = asyncio.create_task(dispatcher.answer({}))
        await settle()
        assert len(member.sent) == dispatcher.capacity
        for result in member.sent[:]:
            result.set_result(({}, 1.0))
        await settle()
        (last,) = member.sent[dispatcher.capacity :]
        last.set_result(({"y": 7}, 1.0))
        assert await patient == {"y": 7}

    asyncio.run(main())


async def warm_lanes(count):
    """Made-up members that have each answered twice, the first of them fastest, and their dispatcher."""
    members = [MadeUpMember() for _ in range(count)]
    dispatcher = Dispatcher([Lane([Hop(member)]) for member in members])
    dispatcher.watch()
    calls = asyncio.gather(*(dispatcher.answer({}) for _ in range(2 * count)))
    await settle()
    for position, member in enumerate(members, 1):
        while member.sent:
            member.sent.pop().set_result(({}, position * 1e-4))
    await calls
    return members, dispatcher


@pytest.mark.parametrize("winner", [0, 1])
def test_a_silent_workers_requests_also_go_elsewhere_and_the_first_answer_counts(winner):
    async def main():
        members, dispatcher = await warm_lanes(2)
        request = asyncio.create_task(dispatcher.answer({}))
        await settle()
        members[0].is_silent = True
        members[0].changed()
        await settle()
        members[winner].sent[0].set_result(({"y": winner}, 1.0))
        assert await request == {"y": winner}
        later = asyncio.create_task(dispatcher.answer({}))
        await settle()
        assert [len(member.sent) for member in members] == [1, 2]
        later.cancel()

    asyncio.run(main())


def test_a_worker_whose_engine_hangs_is_replaced_only_once_nobody_waits_for_it(monkeypatch):
    monkeypatch.setattr(dispatch, "HEARTBEAT_SECONDS", 0.002)
    monkeypatch.setattr(dispatch, "_STUCK_SECONDS", 0.01)

    async def beats(count):
        for _ in range(count):
            await asyncio.sleep(0.002)

    async def main():
        members, dispatcher = await warm_lanes(3)
        request = asyncio.create_task(dispatcher.answer({}))
        await beats(60)
        # It may be the request that hangs them, so the third is spared.
        assert [(len(each.sent), each.replaced) for each in members] == [(1, False), (1, False), (0, False)]
        members[1].sent[0].set_result(({"y": 7}, 1.0))
        assert await request == {"y": 7}
        await beats(10)
        assert [each.replaced for each in members] == [True, False, False]

    asyncio.run(main())


def test_closing_does_not_wait_for_requests_that_were_sent():
    async def make():
        return Dispatcher([Lane([Hop(MadeUpMember())])])

    fleet = Fleet()
    dispatcher = fleet.wait(make)
    cancelled, wanted = (fleet.start(lambda: dispatcher.answer({})) for _ in range(2))
    fleet.wait(settle)
    cancelled.cancel()
    fleet.wait(settle)
    fleet.close()
    assert isinstance(wanted.exception(10), DataError)


def test_a_forked_child_is_refused_and_does_not_wait_for_the_parents_thread(monkeypatch):
    fleet = Fleet()
    monkeypatch.setattr(fleet, "_pid", -1)
    with pytest.raises(DeviceError, match="after a fork"):
        fleet.wait(settle)
    fleet.close()
