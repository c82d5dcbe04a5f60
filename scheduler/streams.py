"""Streams of steps: each kind of step has plans of its own, and each stream has its state."""

from __future__ import annotations

import dataclasses
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np

from trivium.graph.errors import DeviceError
from trivium.graph.passes.fold import fold
from trivium.graph.state.caches import find_caches
from trivium.graph.state.lengths import with_own_lengths
from trivium.graph.state.stepping import Stepping
from trivium.providers.growing import GrowingArray
from trivium.runtime.state import Frames, Held, Home, Phase, Resident, fetch
from trivium.scheduler.rooms import Claim, Rooms
from trivium.tuner.phases import may_want_chunks, token_spaces
from trivium.tuner.report import TrustedPlan
from trivium.tuner.tuner import Tuner

if TYPE_CHECKING:
    from trivium.scheduler.chunks import Chunks

logger = logging.getLogger(__name__)

PROMPTS, TOKENS = "prompts", "tokens"


class _Scheduler(Protocol):
    tuner: Tuner

    @property
    def has_plan(self) -> bool: ...

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...

    def state_homes(self) -> Mapping[str, Home]: ...

    def plans(self) -> list[TrustedPlan]: ...

    def tune(self) -> None: ...

    def close(self) -> None: ...


Scheduler = TypeVar("Scheduler", bound=_Scheduler)


class Phases(Generic[Scheduler]):
    """The schedulers that all streams of one kind share. A step that adds several positions is a prompt."""

    def __init__(self, tuner: Tuner, stepping: Stepping, schedule: Callable[[Tuner], Scheduler]) -> None:
        source = tuner.source
        # A saved plan names the model's operations, so those must stay as they are.
        if tuner.constraints.options.plan is None:
            self.model, renamed = stepping.applied(source)
            inventory = tuner.constraints.inventory
            if inventory.options.memory_limit is not None and any(d.kind != "cpu" for d in inventory.allowed):
                self.model = with_own_lengths(self.model)
        else:
            self.model, renamed = dataclasses.replace(source, carried=stepping.carried), {}
        outputs = self.model.outputs
        self.results = {name: outputs.index(renamed.get(name, name)) for name in stepping.results(source)}
        self.renewed = {each.input: outputs.index(each.output) for each in self.model.carried if each.output}
        self.state = frozenset(each.input for each in self.model.carried)
        self.held = self.state.difference(self.renewed)
        self.uncut = [name for name in stepping.shortened if name not in renamed]
        self.tuner, self._schedule = tuner.for_steps(self.model), schedule
        self.valued = [self.model.inputs.index(n) for n in self.state.intersection(self.tuner.shape_inputs)]
        """The positions of the state whose values fix shapes."""
        self._source, self._carried, self._shortened = source, stepping.carried, tuple(renamed)
        caches = find_caches(self.tuner.general, self.model.carried)
        self._counter = self._counting_input() if caches else None
        self.rooms = Rooms(self.model, caches)
        self.schedulers: dict[str, Scheduler] = {}
        self._made_for: dict[str, int] = {}
        """The bytes of caches that every plan of a phase leaves room for, even one from the cache on disk."""
        self._needed, self._total = self.rooms.needed, 0
        self._handover: dict[str, Home] = {}
        self._lock = threading.Lock()

    def added(self, feed: Mapping[str, Any]) -> int:
        """How many positions a step adds."""
        return 1 if self._counter is None else feed[self._counter].shape[1]

    def scheduler_for(self, feed: Mapping[str, Any]) -> Scheduler:
        name = PROMPTS if self.added(feed) > 1 else TOKENS
        with self._lock:
            self._drop_outgrown()
            if name not in self.schedulers:
                self.schedulers[name] = self._open(name, feed)
            if name == PROMPTS:
                self._follow_tokens()
            return self.schedulers[name]

    def tune(self) -> None:
        """Tokens first, since a plan for prompts pays for moving the state to where they want it."""
        for scheduler in filter(None, map(self.schedulers.get, (TOKENS, PROMPTS))):
            if scheduler.has_plan:
                scheduler.tune()
                self._follow_tokens()

    @cached_property
    def chunks(self) -> Chunks | None:
        """Set if a device that takes only static shapes is in play, and the model allows it."""
        if self._counter is None or self.tuner.shape_inputs or not may_want_chunks(self.tuner.constraints):
            return None
        from trivium.graph.padding.chunks import Chunking, UnchunkableError
        from trivium.scheduler.chunks import Chunks

        model, _ = Stepping(self._carried).applied(self._source)
        try:
            chunking = Chunking.of(dataclasses.replace(fold(model), carried=model.carried), self._counter)
        except UnchunkableError as error:
            logger.info("steps are not cut into chunks, because %s", error)
            return None
        return Chunks(chunking, self._shortened)

    def _open(self, name: str, feed: Mapping[str, Any]) -> Scheduler:
        constraints, needed = self.tuner.constraints, self.rooms.needed
        # Where memory is short, plans are cached by the room that they leave.
        is_short = name in self._made_for or constraints.inventory.options.memory_limit is not None
        room = self._made_for[name] = sum(needed.values()) * is_short
        handover = self._handover if name == PROMPTS else {}
        tuner = self.tuner.for_phase(f"{name} beside {room} bytes" if room else name, handover)
        _phase(tuner).rooms.update(needed)
        if name == PROMPTS and self._counter and constraints.options.profile is not None:
            # A plan from a profile is final, and the first prompt comes before any token.
            tokens = self.tuner.for_phase(TOKENS, {})
            _phase(tokens).rooms.update(needed)
            shapes = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray | Held)}
            _phase(tuner).destinations.update(token_spaces(tokens, self._counter, shapes))
        return self._schedule(tuner)

    def _drop_outgrown(self) -> None:
        """Drop the phases whose plans leave too little room for the caches, so that they are planned anew."""
        if self.tuner.constraints.options.plan is not None:
            return
        needed = self.rooms.needed
        if needed is not self._needed:
            self._needed, self._total = needed, sum(needed.values())
            for rooms in (_phase(each.tuner).rooms for each in self.schedulers.values()):
                rooms.update({name: max(room, rooms.get(name, 0)) for name, room in needed.items()})
        for name, scheduler in list(self.schedulers.items()):
            if self._total > self._made_for[name]:
                is_stale = any(map(self.rooms.outgrow, scheduler.plans()))
            else:  # It may have found no plan for a stream that asked too much.
                is_stale = self._total < self._made_for[name] and not scheduler.has_plan
            if is_stale:
                logger.info("planning %s again, for %d bytes of caches", name, self._total)
                self.schedulers.pop(name).close()

    def _follow_tokens(self) -> None:
        tokens, prompts = self.schedulers.get(TOKENS), self.schedulers.get(PROMPTS)
        if tokens is not None and prompts is not None:
            self._handover.update(homes := tokens.state_homes())
            _phase(prompts.tuner).destinations.update({name: home.space for name, home in homes.items()})

    def _counting_input(self) -> str | None:
        """The input whose second axis has a place for each new position."""
        for name in self.model.inputs:
            shape = self.model.types[name].shape or ()
            if name not in self.state and "mask" not in name and len(shape) > 1:
                return None if isinstance(shape[1], int) else name
        return None


def _phase(tuner: Tuner) -> Phase:
    assert tuner.constraints.phase is not None
    return tuner.constraints.phase


class Steps:
    """One stream. One thread uses it at a time."""

    def __init__(self, phases: Phases[Scheduler], served: Callable[[Scheduler], None]) -> None:
        """`served` is told which scheduler takes each step."""
        self._phases, self._served = phases, served
        self._state: dict[str, Held] = {}
        self._claim: Claim | None = None
        self._frames = Frames()

    def step(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` has each input that is not state yet. Its state is kept as it is, and never changed.

        A step that fails leaves the state as it was.
        """
        phases, earlier = self._phases, self._claim
        feed = {**self._state, **{n: self._hold(v) if n in phases.state else v for n, v in given.items()}}
        self._reserve(phases.rooms.claim_for(feed, phases.added(feed), earlier))
        try:
            results, renewed = self._step(feed)
        except BaseException as error:
            self._reserve(earlier)
            is_resident = any(isinstance(each.value, Resident) for each in self._state.values())
            if not (isinstance(error, DeviceError) and is_resident):
                raise
            raise DeviceError(
                f"{str(error).rstrip('.')}. If the stream's state went with the device, call reset(), and "
                "start again or give a state() that was saved."
            ) from error
        self._state = {name: feed[name] for name in phases.held} | renewed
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
        self._reserve(None)

    def _step(self, feed: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Held]]:
        """The results and the renewed state."""
        scheduler, chunks = self._phases.scheduler_for(feed), self._phases.chunks
        self._served(scheduler)
        take = partial(self._take, scheduler)
        return (chunks and chunks.read(scheduler.tuner, feed, take, self._step)) or take(feed)

    def _take(self, scheduler: _Scheduler, feed: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Held]]:
        phases = self._phases
        inputs = [feed[name] for name in phases.model.inputs]
        for at in phases.valued:
            (inputs[at],) = fetch([inputs[at]])
        outputs = scheduler.run(inputs)
        results = {name: outputs[at] for name, at in phases.results.items()}
        return results, {name: self._hold(outputs[at]) for name, at in phases.renewed.items()}

    def _reserve(self, claim: Claim | None) -> None:
        if claim is not self._claim:
            self._claim = claim
            self._phases.rooms.record(self, claim)

    def _hold(self, value: Any) -> Held:
        return value if isinstance(value, Held) else Held(value, value.shape, self._frames)
