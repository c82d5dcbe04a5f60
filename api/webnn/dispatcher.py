"""Runs a graph from and into tensors, leaving each in the memory of the device that uses it."""

from __future__ import annotations

import logging
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from trivium.graph.errors import DataError, DeviceError, ModelError
from trivium.graph.model import ValueType
from trivium.graph.passes.fold import fold
from trivium.partitioner.plan import Plan
from trivium.runtime.frame import Frame, StepRefusal
from trivium.scheduler.residency import Binding
from trivium.scheduler.scheduler import Scheduler
from trivium.tuner.samples import make_up
from trivium.webnn.storage import Storage

logger = logging.getLogger(__name__)

Storages = Mapping[str, Storage]
V = TypeVar("V")


class _Frames:
    """One binding's frames for the buffers that were used lately."""

    def __init__(self) -> None:
        self.recent: OrderedDict[tuple[Any, ...], Frame] = OrderedDict()
        self._spares: dict[Hashable, deque[Any]] = defaultdict(lambda: deque(maxlen=2))

    def frame(self, binding: Binding, inputs: Storages, outputs: Storages) -> Frame:
        """Move the tensors to their homes, and bind their buffers."""
        # Eager use makes new tensors for every run. They inherit dead ones' buffers, whose frames exist.
        for name, home in binding.inputs.items():
            inputs[name].move(home, spares=self._spares["input", name])
        for name, home in binding.outputs.items():
            outputs[name].move(home, keep=False, spares=self._spares["output", name])
        sources = {name: inputs[name].data for name, home in binding.inputs.items() if home}
        targets = {name: outputs[name].data for name, home in binding.outputs.items() if home}
        key = tuple(map(id, (*sources.values(), *targets.values())))  # A frame keeps its buffers alive.
        return remembered(self.recent, key, lambda: binding.program.bind(sources, targets))


class Dispatcher:
    """What one graph remembers between dispatches. It does not keep the graph's scheduler alive."""

    def __init__(self) -> None:
        self._frames: weakref.WeakKeyDictionary[Binding, _Frames] = weakref.WeakKeyDictionary()
        self._blanks: dict[str, np.ndarray] = {}
        self._output_types: dict[Hashable, Mapping[str, ValueType]] = {}
        self._tuned: OrderedDict[Hashable, bool] = OrderedDict()

    def output_types(self, scheduler: Scheduler, inputs: Storages) -> Mapping[str, ValueType]:
        """As much as the shapes of these inputs tell."""
        tuner = scheduler.tuner
        shapes = {name: inputs[name].descriptor.shape for name in tuner.open_inputs}
        types = self._output_types.get(key := tuple(shapes.values()))
        if types is None:
            try:
                model = fold(tuner.general, shapes) if shapes else tuner.general
            except ModelError as error:
                raise DataError(f"the model cannot take inputs of the shapes {shapes}: {error}") from error
            if len(self._output_types) >= 1024:
                self._output_types.clear()
            types = self._output_types[key] = {name: model.types[name] for name in model.outputs}
        return types

    def run(self, scheduler: Scheduler, inputs: Storages, outputs: Storages) -> None:
        for storage in inputs.values():
            storage.raise_error()
        binding = self.binding(scheduler, inputs, outputs)
        results = None if binding is None else self._run_bound(binding, inputs, outputs)
        source = scheduler.tuner.source
        if results is None:
            values = scheduler.run([inputs[name].view() for name in source.inputs])
            results = dict(zip(source.outputs, values, strict=True))
        for name, storage in outputs.items():
            if (value := results[name]) is not None:
                if ValueType.of(value) != storage.type:
                    raise DataError(
                        f"output {name!r} came out as {ValueType.of(value)}, but its tensor is "
                        f"{storage.type}. Use graph.run where the values decide an output's shape."
                    )
                if not storage.fixed:
                    storage.move(None, keep=False)
                storage.write(value, owned=True)
            storage.error = None

    def record(self, scheduler: Scheduler, inputs: Storages, outputs: Storages, encoder: Any) -> None:
        """The tensors are all fixed on the encoder's device."""
        for storage in inputs.values():
            storage.raise_error()
        binding = self.binding(scheduler, inputs, outputs, insist=True)
        assert binding is not None
        self._frames[binding].frame(binding, inputs, outputs).record(encoder)
        binding.report_this()
        for storage in outputs.values():
            storage.error = None

    def plan(self, scheduler: Scheduler, inputs: Storages, outputs: Storages, *, reported: bool) -> Plan:
        """The plan for these tensors, which the graph's reports then describe if it is `reported`."""
        binding = self.binding(scheduler, inputs, outputs, insist=True)
        assert binding is not None
        if reported:
            binding.report_this()
        return binding.program.plan

    def binding(
        self, scheduler: Scheduler, inputs: Storages, outputs: Storages, *, insist: bool = False
    ) -> Binding | None:
        """Unless one insists, `None` where the graph's ordinary way, through host arrays, serves."""
        # One tensor cannot go to two homes.
        counts = Counter(inputs.values())
        fixed_inputs = {name: each.home for name, each in inputs.items() if each.fixed or counts[each] > 1}
        fixed_outputs = {name: each.home for name, each in outputs.items() if each.fixed}
        binding = scheduler.bind(self._feed(scheduler, inputs), fixed_inputs, fixed_outputs, insist=insist)
        if binding is None:
            for storage in inputs.values():
                if not storage.fixed:
                    storage.move(None)
        elif binding not in self._frames:
            self._frames[binding] = _Frames()
        return binding

    def forget(self, buffer: Any) -> None:
        for frames in self._frames.values():
            for key in [key for key in frames.recent if id(buffer) in key]:
                del frames.recent[key]

    def _run_bound(self, binding: Binding, inputs: Storages, outputs: Storages) -> dict[str, Any] | None:
        """The outputs that arrive on the host; `None` if the device failed, or refused these values."""
        model, frames = binding.program.model, self._frames[binding]
        try:
            frame = frames.frame(binding, inputs, outputs)
            results = binding.run(
                frame, [None if binding.inputs[n] else inputs[n].data for n in model.inputs]
            )
        except (DeviceError, StepRefusal) as error:
            logger.info("dispatching through the host, where the work can go to another device: %s", error)
            frames.recent.clear()
            return None
        return dict(zip(model.outputs, results, strict=True))

    def _feed(self, scheduler: Scheduler, inputs: Storages) -> dict[str, np.ndarray]:
        """Inputs to choose a plan by. Only shapes matter, unless the graph has yet to be tuned for them."""
        tuner = scheduler.tuner
        if scheduler.has_plan and not tuner.is_open:
            self._blanks = self._blanks or {name: _blank(inputs[name]) for name in tuner.source.inputs}
            return self._blanks
        shapes = {name: inputs[name].descriptor.shape for name in tuner.source.inputs}
        feed = {name: _blank(inputs[name]) for name in shapes}
        feed |= {name: inputs[name].read() for name in tuner.shape_inputs}
        signature = *shapes.values(), *(feed[name].tobytes() for name in tuner.shape_inputs)
        if signature not in self._tuned:
            # The caller's own buffers need not allow copying out.
            sealed = {name for name, each in inputs.items() if each.shared and each.home}
            guesses = make_up(tuner.source, shapes) if sealed else {}
            for name in inputs.keys() - tuner.shape_inputs:
                feed[name] = guesses[name] if name in sealed else inputs[name].read()
        remembered(self._tuned, signature, lambda: True)
        return feed


def _blank(storage: Storage) -> np.ndarray:
    """An array of the same type that takes no memory."""
    return np.broadcast_to(np.zeros((), storage.descriptor.data_type), storage.descriptor.shape)


def remembered(recent: OrderedDict[Any, V], key: Hashable, make: Callable[[], V], most: int = 8) -> V:
    """The entry for the key, made if need be, in a cache of those used last."""
    if key not in recent:
        recent[key] = make()
        if len(recent) > most:
            recent.popitem(last=False)
    recent.move_to_end(key)
    return recent[key]
