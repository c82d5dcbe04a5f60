"""The prepared state of one request in flight: its device buffers and its flat list of steps."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.graph.model import Model, ValueType
from trivium.partitioner.plan import Plan, Subgraph, Transfer
from trivium.providers.interface import HOST, Buffer, Executable, HostExecutable, Launch, Memory
from trivium.providers.refusal import RefusedValuesError
from trivium.runtime.lanes import Lanes
from trivium.runtime.steps import Place, Step, download_groups, expiries, sequence

Action = Callable[[list[Any]], None]
"""Performs a step on a request's host values, which are held in a list by slot."""


class StepFailure(DeviceError):
    """A device failed during a run."""

    def __init__(self, message: str, devices: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.devices = devices


class StepRefusal(UnsupportedError):
    """A sound device would not compute these particular values exactly."""

    def __init__(self, message: str, devices: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.devices = devices


@dataclass(frozen=True)
class Residence:
    """The memory space of each input and output that is not on the host."""

    inputs: tuple[tuple[str, str], ...] = ()
    outputs: tuple[tuple[str, str], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    @property
    def spaces(self) -> set[str]:
        return {space for _, space in (*self.inputs, *self.outputs)}


@dataclass(frozen=True)
class Span:
    """When one step ran, in seconds from the start of its request."""

    work: Subgraph | Transfer
    start: float
    seconds: float


class Frame:
    """Runs requests one at a time; with no device buffers and no overlap, any number at once.

    `inputs` and `outputs` hold the buffers of resident values: the caller's where given, else new ones.
    """

    def __init__(
        self,
        model: Model,
        plan: Plan,
        executables: Sequence[Executable],
        memories: Mapping[str, Memory],
        residence: Residence,
        inputs: Mapping[str, Buffer],
        outputs: Mapping[str, Buffer],
    ) -> None:
        self._model, self._plan, self._memories = model, plan, memories
        self.inputs = self._resident(residence.inputs, inputs)
        self.outputs = self._resident(residence.outputs, outputs)
        self._steps = sequence(plan)
        self._slots = {name: slot for slot, name in enumerate(model.inputs)}
        self._buffers = {(name, space): self.inputs[name] for name, space in residence.inputs}
        written = {place for step in self._steps for place in step.writes}
        self._buffers |= {place: self.outputs[place[0]] for place in residence.outputs if place in written}
        self._launches: list[Launch] = []
        self._actions = self._prepare(executables, {*self._buffers, *((n, HOST) for n in model.outputs)})
        self._passed = [(name, space) for name, space in residence.outputs if (name, space) not in written]
        self._blank = [None] * (len(self._slots) - len(model.inputs))
        self._results = [self._result(index, name, written) for index, name in enumerate(model.outputs)]
        self._lanes = Lanes(self._steps) if plan.overlap else None

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Map host inputs to host outputs, by position. Resident ones are `None` in both."""
        values = [*inputs, *self._blank]
        if self._lanes is not None:
            self._lanes.run(lambda index: self._perform(index, values))
        else:
            action = None
            try:
                for action in self._actions:
                    action(values)
            except (DeviceError, RefusedValuesError) as error:
                assert action is not None
                raise self._attribute(error, self._actions.index(action)) from error
        for name, space in self._passed:
            self._pass_through(name, space)
        return [result(values) for result in self._results]

    def record(self, encoder: Any) -> None:
        """Add the whole request to the caller's command encoder."""
        if len(self._launches) != len(self._steps) or self._passed or len(self._memories) > 1:
            raise UnsupportedError(
                "only a graph that runs wholly on one GPU, from and into its buffers, can be recorded. "
                "Build it on a context with devices=['wgpu'], and see graph.explain()."
            )
        for launch in self._launches:
            launch.record(encoder)

    def trace(self, inputs: Sequence[Any]) -> list[Span]:
        """Run once, waiting for the device after each step so that its time is its own."""
        values = [*inputs, *self._blank]
        spans: dict[int, Span] = {}
        origin = time.perf_counter()

        def perform(index: int) -> None:
            step = self._steps[index]
            start = time.perf_counter()
            self._perform(index, values)
            for space in {space for _, space in step.writes} - {HOST}:
                self._memories[space].synchronize()
            spans[index] = Span(step.work, start - origin, time.perf_counter() - start)

        if self._lanes is not None:
            self._lanes.run(perform)
        else:
            for index in range(len(self._steps)):
                perform(index)
        return [spans[index] for index in range(len(self._steps))]

    def _resident(self, places: Sequence[Place], given: Mapping[str, Buffer]) -> dict[str, Buffer]:
        return {
            name: given[name] if name in given else self._memories[space].allocate(self._model.types[name])
            for name, space in places
        }

    def _prepare(self, executables: Sequence[Executable], kept: set[Place]) -> list[Action]:
        # Overlapped steps finish in no fixed order, so nothing can be known to have expired.
        reuse = not self._plan.overlap and "reuse" not in os.environ.get("TRIVIUM_DISABLE", "").split(",")
        expired = expiries(self._steps, kept) if reuse else [[] for _ in self._steps]
        spare: dict[tuple[str, ValueType], list[Buffer]] = {}
        remaining = iter(executables)
        actions: list[Action] = []
        downloads = download_groups(self._steps, together=not self._plan.overlap)
        for index, (step, places) in enumerate(zip(self._steps, expired, strict=True)):
            for name, space in step.writes:
                type = self._model.types[name]
                if space == HOST:
                    self._slots.setdefault(name, len(self._slots))
                elif (name, space) not in self._buffers:
                    free = spare.get((space, type))
                    self._buffers[name, space] = free.pop() if free else self._memories[space].allocate(type)
            dropped = [self._slots[name] for name, space in places if space == HOST]
            if index in downloads:
                actions.append(self._download(downloads[index]))
            elif isinstance(step.work, Transfer):
                actions.append(self._upload(step.work, dropped))
            else:
                actions.append(self._compute(step, next(remaining), dropped))
            for name, space in places:
                if space != HOST:
                    spare.setdefault((space, self._model.types[name]), []).append(self._buffers[name, space])
        return actions

    def _upload(self, transfer: Transfer, dropped: list[int]) -> Action:
        slot, space = self._slots[transfer.tensor], transfer.target
        memory, buffer = self._memories[space], self._buffers[transfer.tensor, space]

        def upload(values: list[Any]) -> None:
            memory.upload(values[slot], buffer)
            if dropped:
                values[slot] = None

        return upload

    def _download(self, transfers: Sequence[Transfer]) -> Action:
        if not transfers:
            return lambda values: None
        memory = self._memories[transfers[0].source]
        buffers = [self._buffers[each.tensor, each.source] for each in transfers]
        slots = [self._slots[each.tensor] for each in transfers]

        def download(values: list[Any]) -> None:
            for slot, array in zip(slots, memory.download_all(buffers), strict=True):
                values[slot] = array

        return download

    def _compute(self, step: Step, executable: Executable, dropped: list[int]) -> Action:
        if not isinstance(executable, HostExecutable):
            launch = executable.bind(
                [self._buffers[place] for place in step.reads],
                [self._buffers[place] for place in step.writes],
            )
            self._launches.append(launch)
            return lambda values: launch()
        run = executable.run
        reads = [self._slots[name] for name, _ in step.reads]
        writes = [self._slots[name] for name, _ in step.writes]

        def compute(values: list[Any]) -> None:
            for slot, value in zip(writes, run([values[slot] for slot in reads]), strict=True):
                values[slot] = value
            for slot in dropped:
                values[slot] = None

        return compute

    def _result(self, index: int, name: str, written: set[Place]) -> Callable[[list[Any]], Any]:
        """How to get an output that is the caller's to keep: one that no step made for it is copied."""
        if name in self.outputs:
            return lambda values: None
        if name in self._model.constants:
            constant = self._model.constants[name].copy()
            return lambda values: constant.copy()
        slot = self._slots[name]
        if (name, HOST) in written and self._model.outputs.index(name) == index:
            return lambda values: values[slot]
        return lambda values: copy.deepcopy(values[slot])

    def _pass_through(self, name: str, space: str) -> None:
        """Fill a resident output that is a constant, or an input in the same space."""
        memory = self._memories[space]
        array = memory.download(self.inputs[name]) if name in self.inputs else self._model.constants[name]
        memory.upload(array, self.outputs[name])

    def _perform(self, index: int, values: list[Any]) -> None:
        try:
            self._actions[index](values)
        except (DeviceError, RefusedValuesError) as error:
            raise self._attribute(error, index) from error

    def _attribute(self, error: Exception, index: int) -> Exception:
        work = self._steps[index].work
        if isinstance(work, Subgraph):
            devices = frozenset({work.device.id})
        else:
            space = _device_space(work)
            devices = frozenset(s.device.id for s in self._plan.subgraphs if s.device.space == space)
        return (StepFailure if isinstance(error, DeviceError) else StepRefusal)(str(error), devices)


def _device_space(transfer: Transfer) -> str:
    return transfer.target if transfer.source == HOST else transfer.source
