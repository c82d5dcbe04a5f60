"""A program whose carried outputs stay where they are written, to be the inputs of the next step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trivium.graph.errors import DeviceError
from trivium.graph.state.caches import Cache, find_caches, reads_only_shape
from trivium.partitioner.plan import Plan, Subgraph
from trivium.partitioner.state import state_homes
from trivium.providers.interface import HOST, Executable, Memory
from trivium.providers.refusal import RefusedValuesError
from trivium.runtime import forks
from trivium.runtime.frame import Frame, Residence, Span, StepFailure, StepRefusal
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel
from trivium.runtime.state import Frames, Held, Home, Resident, fetch, settle


class StatefulProgram(Program):
    """Plain arrays take the same way as a stream's state does, so that way is what is verified and timed."""

    def __init__(
        self,
        specialised: SpecialisedModel,
        plan: Plan,
        executables: Sequence[Executable],
        memories: Mapping[str, Memory],
        handover: Mapping[str, Home],
    ) -> None:
        """`handover` is as in `Phase`."""
        model, residence = specialised.model, _residence(specialised, plan)
        self.model, self._handover = model, handover
        carried = [each for each in specialised.source.carried if each.input in model.inputs]
        self._renewed = {each.input: model.outputs.index(each.output) for each in carried if each.output}
        spaces, caches, axes = dict(residence.inputs), find_caches(model, carried), dict[str, int]()
        self._stepping: list[Executable] = []
        for subgraph, executable in zip(plan.subgraphs, executables, strict=True):
            own = [
                cache
                for cache in caches
                if subgraph.device.space == spaces.get(cache.input, HOST)
                and self._is_private(cache, subgraph, plan)
            ]
            appending = executable.appending(own) if own else None
            self._stepping.append(appending or executable)
            axes.update((cache.input, cache.axis) for cache in own if appending)
        self.homes = {
            each.input: Home(
                space := spaces.get(each.input, HOST),
                memories.get(space),
                model.types[each.input],
                each.output is not None,
                axes.get(each.input),
            )
            for each in carried
        }
        """By the input that each state feeds."""
        self._renewed_in: dict[Memory | None, list[str]] = {}
        for name in self._renewed:
            self._renewed_in.setdefault(self.homes[name].memory, []).append(name)
        super().__init__(model, plan, executables, memories, residence)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """If any state comes `Held`, the carried outputs are too. A failure leaves the state as it was."""
        outputs = self._step(self._holding(inputs))
        return outputs if any(isinstance(each, Held) for each in inputs) else fetch(outputs)

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Frame:
        return Frame(self.model, self.plan, self._stepping, self.memories, self.residence, inputs, outputs)

    def rehearsal(self, inputs: Sequence[Any]) -> Callable[[], object]:
        given = self._holding(inputs)

        def request() -> None:
            outputs = self._step(given)
            renewed = {name: outputs[at] for name, at in self._renewed.items() if name in self._handover}
            # A copy of the frames, since a move would clear those that the next request is timed with.
            settle({n: Held(each.value, each.shape, Frames()) for n, each in renewed.items()}, self._handover)
            for memory in self.memories.values():
                memory.synchronize()

        return request

    def trace(self, inputs: Sequence[Any]) -> list[Span]:
        frame, values = self._prepare(self._holding(inputs))
        return frame.trace(values)

    def _is_private(self, cache: Cache, subgraph: Subgraph, plan: Plan) -> bool:
        """Whether this subgraph appends to the cache, and no other has to read it."""
        model, names = self.model, {cache.input, cache.output}
        if cache.output not in subgraph.outputs or cache.input in model.outputs:
            return False
        return (
            sum(not reads_only_shape(each) for each in model.readers[cache.input]) == 1
            and model.outputs.count(cache.output) == 1
            and all(names.isdisjoint(each.inputs) for each in plan.subgraphs if each is not subgraph)
        )

    def _holding(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The inputs by name, with all the state held."""
        given = dict(zip(self.model.inputs, inputs, strict=True))
        frames = next((each.frames for each in inputs if isinstance(each, Held)), None)
        frames = Frames() if frames is None else frames
        for name in self.homes:
            if not isinstance(value := given[name], Held):
                given[name] = Held(value, value.shape, frames)
        return given

    def _step(self, given: Mapping[str, Any]) -> list[Any]:
        frame, values = self._prepare(given)
        outputs = frame.run(values)
        for memory, names in self._renewed_in.items():
            if memory is None:
                presents = [outputs[self._renewed[name]] for name in names]
                shapes = [each.shape for each in presents]
            else:
                pasts = (given[name].value for name in names)
                presents = [Resident(past.home, past.spare, past.buffer) for past in pasts]
                shapes = memory.shapes([each.buffer for each in presents])
            for name, present, shape in zip(names, presents, shapes, strict=True):
                outputs[self._renewed[name]] = Held(present, shape, given[name].frames)
        return outputs

    def _prepare(self, given: Mapping[str, Any]) -> tuple[Frame, list[Any]]:
        if self._lost:
            raise StepFailure(forks.CAUSE, self._lost)
        state = {name: given[name] for name in self.homes}
        try:
            settle(state, self.homes)
            frame = self._shared or self._frame_for(state)
        except (DeviceError, RefusedValuesError) as error:
            devices = (each.device for each in self.plan.subgraphs if each.device.space != HOST)
            kind = StepFailure if isinstance(error, DeviceError) else StepRefusal
            raise kind(str(error), frozenset(device.id for device in devices)) from error
        return frame, [state[name].value if name in state else given[name] for name in self.model.inputs]

    def _frame_for(self, state: Mapping[str, Held]) -> Frame:
        """The buffers change places at each step, so a stream has two frames."""
        residents = {name: held.value for name, held in state.items() if isinstance(held.value, Resident)}
        frames = next((held.frames for held in state.values()), Frames()).setdefault(self, {})
        key = tuple([id(each.buffer) for each in residents.values()])  # A frame keeps its buffers alive.
        if key not in frames:
            names = self.model.outputs
            frames[key] = self.bind(
                {name: each.buffer for name, each in residents.items()},
                {names[self._renewed[name]]: each.spare for name, each in residents.items() if each.spare},
            )
        return frames[key]


def _residence(specialised: SpecialisedModel, plan: Plan) -> Residence:
    """The state that lives on a device, since the plan uses it there."""
    homes = state_homes(specialised.movable, plan.subgraphs)
    spaces = {each: space for each, space in homes.items() if space != HOST}
    return Residence(
        tuple((each.input, space) for each, space in spaces.items()),
        tuple((each.output, space) for each, space in spaces.items() if each.output),
    )
