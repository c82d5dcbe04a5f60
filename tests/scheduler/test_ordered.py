"""Results come in order, lazily, and an error reaches only its own request."""

import itertools
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from trivium import DataError
from trivium.scheduler.ordered import Ordered


def at_once(item, coming):
    future = Future()
    future.set_result(12 // item)
    return future


@pytest.mark.parametrize("bound", [1, 3, 8])
def test_results_keep_their_order_and_their_bound_over_an_endless_source(bound):
    delays, taken = random.Random(bound), []

    def source():
        for number in itertools.count():
            taken.append(number)
            yield number, delays.random() / 500

    with ThreadPoolExecutor(4) as pool:
        results = Ordered(
            lambda item, _: pool.submit(lambda: time.sleep(item[1]) or item[0]), source(), None, lambda: bound
        )
        assert not taken
        for number in range(40):
            assert next(results) == number
            assert len(taken) <= number + bound


def test_an_error_is_raised_in_its_place_and_the_stream_goes_on():
    results = Ordered(at_once, [1, 0, 3], 3, int)
    assert next(results) == 12
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert list(results) == [4]


def test_errors_may_be_yielded_but_the_sources_own_is_raised_after_what_precedes_it():
    def source():
        yield from (0, 2)
        raise OSError("unplugged")

    results = Ordered(at_once, source(), 8, int, return_exceptions=True)
    assert isinstance(next(results), ZeroDivisionError)
    assert next(results) == 6
    with pytest.raises(OSError, match="unplugged"):
        next(results)
    assert list(results) == []


def test_a_source_that_survives_its_error_is_read_on():
    results = Ordered(at_once, map(int, ["1", "x", "2"]), 8, int)
    assert next(results) == 12
    with pytest.raises(ValueError, match="invalid literal"):
        next(results)
    assert list(results) == [6]


@pytest.mark.parametrize("dropped", [False, True])
def test_closing_or_dropping_cancels_what_has_not_started(dropped):
    futures = [at_once(1, 0), Future(), Future(), Future()]
    source = iter(futures)
    results = Ordered(lambda future, _: future, source, 3, int)
    next(results)
    started = futures[1 : len(futures) - source.__length_hint__()]
    if dropped:
        del results
    else:
        results.close()
        assert list(results) == []
    assert all(future.cancelled() for future in started)
    assert not futures[-1].cancelled()


def test_a_slow_source_does_not_hold_back_a_ready_result():
    taken = []
    source = (time.sleep(0.01) or taken.append(number) or 1 for number in range(50))
    assert next(Ordered(at_once, source, 50, int)) == 12
    assert taken == [0]


@pytest.mark.parametrize(
    ("requests", "bound", "message"),
    [([], 0, "in_flight"), ([], 1.5, "in_flight"), ({"x": 1}, None, "use run"), (3, None, "iterable")],
)
def test_bad_arguments_are_refused_at_once(requests, bound, message):
    with pytest.raises(DataError, match=message):
        Ordered(at_once, requests, bound, int)
