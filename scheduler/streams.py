"""Streams of steps: each kind of step has plans of its own, and each stream has its state."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from trivium.graph.errors import DeviceError
from trivium.graph.state.caches import find_caches
from trivium.graph.state.stepping import Stepping
from trivium.providers.growing import GrowingArray
from trivium.runtime.state import Frames, Held, Home, Resident, fetch
from trivium.tuner.tuner import Tuner

PROMPTS, TOKENS = "prompts", "tokens"


class _Scheduler(Protocol):
    @property
    def has_plan(self) -> bool: ...

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...

    def state_homes(self) -> Mapping[str, Home]: ...

    def tune(self) -> None: ...


Scheduler = TypeVar("Scheduler", bound=_Scheduler)


class Phases(Generic[Scheduler]):
    """The schedulers that all streams of one kind share. A step that adds several positions is a prompt."""

    def __init__(self, tuner: Tuner, stepping: Stepping, schedule: Callable[[Tuner], Scheduler]) -> None:
        source = tuner.source
        # A saved plan names the model's operations, so those must stay as they are.
        if tuner.constraints.options.plan is None:
            self.model, renamed = stepping.applied(source)
        else:
            self.model, renamed = dataclasses.replace(source, carried=stepping.carried), {}
        outputs = self.model.outputs
        self.results = {name: outputs.index(renamed.get(name, name)) for name in stepping.results(source)}
        self.renewed = {each.input: outputs.index(each.output) for each in self.model.carried if each.output}
        self.state = frozenset(each.input for each in self.model.carried)
        self.uncut = [name for name in stepping.shortened if name not in renamed]
        self.tuner, self._schedule = tuner.for_steps(self.model), schedule
        self._counter = self._counting_input()
        self.schedulers: dict[str, Scheduler] = {}
        self._handover: dict[str, Home] = {}
        self._lock = threading.Lock()

    def scheduler_for(self, given: Mapping[str, Any]) -> Scheduler:
        is_prompt = self._counter is not None and given[self._counter].shape[1] > 1
        phase = PROMPTS if is_prompt else TOKENS
        if phase not in self.schedulers:
            with self._lock:
                if phase not in self.schedulers:
                    tuner = self.tuner.for_phase(phase, self._handover if is_prompt else {})
                    self.schedulers[phase] = self._schedule(tuner)
        if is_prompt:
            self._follow_tokens()
        return self.schedulers[phase]

    def tune(self) -> None:
        """Tokens first, since a plan for prompts pays for moving the state to where they want it."""
        for scheduler in filter(None, map(self.schedulers.get, (TOKENS, PROMPTS))):
            if scheduler.has_plan:
                scheduler.tune()
                self._follow_tokens()

    def _follow_tokens(self) -> None:
        if TOKENS in self.schedulers:
            self._handover.update(self.schedulers[TOKENS].state_homes())

    def _counting_input(self) -> str | None:
        """The input whose second axis has a place for each new position, if the model has a cache."""
        model = self.tuner.general
        if not find_caches(model, self.model.carried):
            return None
        for name in self.model.inputs:
            shape = self.model.types[name].shape or ()
            if name not in self.state and "mask" not in name and len(shape) > 1:
                return None if isinstance(shape[1], int) else name
        return None


class Steps:
    """One stream. One thread uses it at a time."""

    def __init__(self, phases: Phases[Scheduler], served: Callable[[Scheduler], None]) -> None:
        """`served` is told which scheduler takes each step."""
        self._phases, self._served = phases, served
        self._state: dict[str, Held] = {}
        self._frames = Frames()

    def step(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` has each input that is not state yet. Its state is kept as it is, and never changed.

        A step that fails leaves the state as it was.
        """
        phases = self._phases
        feed = {**self._state, **{n: self._hold(v) if n in phases.state else v for n, v in given.items()}}
        inputs = [feed[name] for name in phases.model.inputs]
        for name in phases.state.intersection(phases.tuner.shape_inputs):
            inputs[phases.model.inputs.index(name)] = fetch([feed[name]])[0]
        scheduler = phases.scheduler_for(given)
        self._served(scheduler)
        try:
            outputs = scheduler.run(inputs)
        except DeviceError as error:
            if not any(isinstance(each.value, Resident) for each in self._state.values()):
                raise
            raise DeviceError(
                f"{str(error).rstrip('.')}. If the stream's state went with the device, call reset(), and "
                "start again or give a state() that was saved."
            ) from error
        self._state = {name: feed[name] for name in phases.state}
        self._state.update((name, self._hold(outputs[at])) for name, at in phases.renewed.items())
        results = {name: outputs[at] for name, at in phases.results.items()}
        return results | {name: results[name][:, -1:].copy() for name in phases.uncut}

    def state(self, shared: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
        """Copies on the host, except that a cache which lives in its `shared` array is that array."""
        values: dict[str, Any] = {n: self._state[n] for n in self._phases.model.inputs if n in self._state}
        for name, array in (shared or {}).items():
            if isinstance(value := self._state[name].value, GrowingArray) and value.room is array:
                values[name] = array
        return dict(zip(values, fetch(list(values.values())), strict=True))

    def clear(self) -> None:
        self._state, self._frames = {}, Frames()

    def _hold(self, value: Any) -> Held:
        return value if isinstance(value, Held) else Held(value, value.shape, self._frames)
