"""Runs one request's steps on several threads, so that devices and copies work at the same time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from trivium.runtime.steps import Step, dependencies


class Lanes:
    """One thread for each piece of hardware and each direction of copying. One request at a time."""

    def __init__(self, steps: Sequence[Step]) -> None:
        lanes: dict[str, list[int]] = {}
        for index, step in enumerate(steps):
            lanes.setdefault(step.lane, []).append(index)
        self._lanes = list(lanes.values())
        self._dependencies = dependencies(steps)
        self._threads = ThreadPoolExecutor(max(1, len(lanes) - 1), "trivium-lane")

    def run(self, perform: Callable[[int], None]) -> None:
        """Call `perform` with each step's index, after the steps that it needs. Raises the first error."""
        finished = [threading.Event() for _ in self._dependencies]
        errors: list[BaseException] = []

        def follow(lane: list[int]) -> None:
            try:
                for index in lane:
                    for needed in self._dependencies[index]:
                        finished[needed].wait()
                    if errors:
                        return
                    perform(index)
                    finished[index].set()
            except BaseException as error:
                errors.append(error)
                for event in finished:
                    event.set()

        others = [self._threads.submit(follow, lane) for lane in self._lanes[1:]]
        for lane in self._lanes[:1]:
            follow(lane)
        wait(others)
        if errors:
            raise errors[0]
