"""The driver's side of a cluster, with made-up workers in place of actors."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from trivium import DataError, DeviceError
from trivium.cluster.dispatch import Dispatcher, Hop, Lane
from trivium.cluster.fleet import Fleet


class MadeUpMember:
    """Answers a request only when the test does."""

    is_ready, failure = True, None

    def __init__(self):
        self.lost, self.sent = asyncio.get_running_loop().create_future(), []

    def submit(self, method, feed):
        self.sent.append(result := Future())
        result.set_running_or_notify_cancel()
        return None, SimpleNamespace(future=lambda: result)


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
