"""The background worker spends what requests have earned, and no more. The clock here is made up."""

import threading
from types import SimpleNamespace

import pytest

from trivium import DeviceError
from trivium.scheduler import worker
from trivium.scheduler.traffic import Traffic
from trivium.scheduler.worker import Job, Worker
from trivium.tuner import policy
from trivium.tuner.budget import Budget, Step


class Process:
    """A worker and its traffic, on a clock that only steps advance."""

    def __init__(self, monkeypatch):
        self.now, self.taken, self.traffic = 0.0, [], Traffic()
        monkeypatch.setattr(worker, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(worker, "TRAFFIC", self.traffic)
        self.worker = Worker()

    def add(self, name, *seconds, overrun=1, **options):
        def steps():
            for each in seconds:
                yield Step(name, each)
                self.now += overrun * each
                self.taken.append(name)

        job = self.worker.add(Job(name, steps(), **options))
        self.worker.wait()
        return job

    def serve(self, seconds):
        self.traffic.seconds += seconds
        self.worker.wake()
        self.worker.wait()
        return "".join(self.taken)


@pytest.fixture
def process(monkeypatch):
    return Process(monkeypatch)


def test_a_step_is_paid_for_before_it_starts(process):
    job = process.add("a", 1, 2)
    assert [process.serve(seconds) for seconds in (9, 1.1, 19, 1.1)] == ["", "a", "a", "aa"]
    assert job.is_done and job.spent == 3


def test_all_jobs_share_a_tenth_even_when_steps_overrun(process):
    jobs = [process.add(name, *[0.1] * 10, overrun=3) for name in "abc"]
    for _ in range(60):
        process.serve(1)
        assert process.now <= 0.1 * process.traffic.seconds + 0.3
    assert process.serve(40) == "a" * 10 + "b" * 10 + "c" * 10 and all(job.is_done for job in jobs)


def test_an_old_allowance_does_not_all_go_to_a_new_job(process):
    process.serve(100_000)
    job = process.add("a", *[1] * 100)
    assert job.spent == policy.MOST_ALLOWANCE


def test_an_advance_is_for_its_own_job_and_is_repaid(process):
    jobs = process.add("a", 1), process.add("b", 2, advance=lambda: 2)
    assert [process.serve(seconds) for seconds in (0, 29, 2)] == ["b", "b", "ba"]
    assert all(job.is_done for job in jobs)


def test_an_unpaid_job_goes_at_once_and_costs_the_others_nothing(process):
    jobs = process.add("a", 1), process.add("u", 50, paid=False)
    assert [process.serve(seconds) for seconds in (0, 11)] == ["u", "ua"]
    assert all(job.is_done for job in jobs)


def test_a_job_that_is_dropped_cancelled_or_fails_holds_no_other_up(process):
    def failing():
        yield Step("failing")
        raise DeviceError("made-up device loss")

    process.add("dropped", 100)
    cancelled, failed = process.add("cancelled", 100), process.worker.add(Job("failing", failing()))
    last = process.add("z", 1)
    cancelled.cancel()
    assert process.serve(11) == "z" and failed.is_done and last.is_done and not process.worker.jobs


def test_the_caller_may_finish_a_job_whatever_the_allowance(process):
    process.worker.finish(process.add("a", 5, 5), Budget(0))
    assert process.serve(0) == "aa"


def test_only_a_timed_step_holds_requests_back(process):
    held = []

    def steps():
        for timed in (False, True, False):
            yield Step("step", timed=timed)
            held.append(process.traffic.is_held)

    job = process.worker.add(Job("job", steps()))
    process.worker.wait()
    assert held == [False, True, False] and job.is_done and not process.traffic.is_held


def test_a_hold_waits_for_running_requests_and_keeps_new_ones_out():
    traffic, events = Traffic(), []

    def request():
        traffic.leave(traffic.enter())
        events.append("later request")

    def timing():
        with traffic.held():
            later.start()
            later.join(0.05)
            events.append("timing")

    start, later = traffic.enter(), threading.Thread(target=request)
    (timer := threading.Thread(target=timing)).start()
    timer.join(0.05)
    events.append("running request")
    traffic.leave(start)
    timer.join()
    later.join()
    assert events == ["running request", "timing", "later request"]


def test_work_is_put_off_while_the_process_may_start_no_thread(process, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        job = process.add("a", 0)
    assert not job.is_done and process.serve(0) == "a"
