"""A plan with its subgraphs compiled, ready to run from any number of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from trivium.graph.model import Model
from trivium.partitioner.plan import Plan
from trivium.providers.interface import Buffer, Executable, Memory
from trivium.runtime import forks
from trivium.runtime.frame import Frame, Residence, Span, StepFailure

MOST_FRAMES = 4
"""Each frame holds device buffers of its own. A few keep a device fed; more would only take its memory."""


class Program:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        executables: Sequence[Executable],
        memories: Mapping[str, Memory],
        residence: Residence,
    ) -> None:
        """`executables` match the plan's subgraphs; `memories` has each space in use but the host's."""
        self.model, self.plan, self.residence = model, plan, residence
        self.executables, self.memories = executables, memories
        self._idle = [self.bind({}, {})]
        self._vacancies = threading.BoundedSemaphore(MOST_FRAMES)
        self._shared = None if memories or plan.overlap else self._idle[0]
        self._lost: frozenset[str] = frozenset()
        forks.owners.add(self)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Map the model's inputs to its outputs, by position, on the host whatever the residence."""
        if self._shared is not None:
            return self._shared.run(inputs)
        with self._borrow() as frame:
            self._stage(frame, inputs)
            outputs = frame.run(inputs)
            spaces = dict(self.residence.outputs)
            return [
                self.memories[spaces[name]].download(frame.outputs[name]) if name in spaces else value
                for name, value in zip(self.model.outputs, outputs, strict=True)
            ]

    def bind(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> Frame:
        """A frame that reads and writes the caller's buffers for the resident inputs and outputs."""
        return Frame(self.model, self.plan, self.executables, self.memories, self.residence, inputs, outputs)

    def rehearsal(self, inputs: Sequence[Any]) -> Callable[[], object]:
        """One whole request as the plan has it, for timing: resident values stay on their device."""
        if not self.residence:
            return lambda: self.run(inputs)
        frame = self.bind({}, {})
        self._stage(frame, inputs)

        def request() -> None:
            frame.run(inputs)
            for memory in self.memories.values():
                memory.synchronize()

        return request

    def trace(self, inputs: Sequence[Any]) -> list[Span]:
        """Run once and time each step."""
        with self._borrow() as frame:
            self._stage(frame, inputs)
            return frame.trace(inputs)

    def disown(self, devices: frozenset[str]) -> None:
        """After a fork: give up these devices, and the frames, whose threads are gone."""
        self._lost = devices.intersection(subgraph.device.id for subgraph in self.plan.subgraphs)
        self._idle, self._vacancies = [], threading.BoundedSemaphore(MOST_FRAMES)
        if self._lost:
            self._shared = None

    def _stage(self, frame: Frame, inputs: Sequence[Any]) -> None:
        for name, space in self.residence.inputs:
            self.memories[space].upload(inputs[self.model.inputs.index(name)], frame.inputs[name])

    @contextmanager
    def _borrow(self) -> Iterator[Frame]:
        if self._lost:
            raise StepFailure(forks.CAUSE, self._lost)
        with self._vacancies:
            try:
                frame = self._idle.pop()
            except IndexError:
                frame = self.bind({}, {})
            # A frame whose request failed or was interrupted may still have work under way: drop it.
            yield frame
            self._idle.append(frame)
