"""Runs a graph from and into tensors, leaving each in the memory of the device that uses it."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from trivium.graph.errors import DataError, DeviceError, ModelError
from trivium.graph.model import ValueType
from trivium.graph.passes.fold import fold
from trivium.partitioner.plan import Plan
from trivium.providers.interface import Device
from trivium.scheduler.frame import Frame, Residence, StepRefusal
from trivium.tuner.compiler import Compiler
from trivium.tuner.costs import arrange, groups_of, skeleton
from trivium.tuner.evidence import Deployment
from trivium.tuner.routing import Route, Router
from trivium.tuner.samples import make_up
from trivium.webnn.storage import Storage, home_of

logger = logging.getLogger(__name__)

Storages = Mapping[str, Storage]
Homes = Mapping[str, Device | None]
V = TypeVar("V")


class Binding:
    """A plan with a home for each input and output, and its frames for the buffers that were used lately."""

    def __init__(
        self, router: Router, deployment: Deployment, fixed_inputs: Homes, fixed_outputs: Homes
    ) -> None:
        inputs, outputs = _natural_homes(deployment)
        self.inputs = {name: fixed_inputs.get(name, home) for name, home in inputs.items()}
        self.outputs = {name: fixed_outputs.get(name, home) for name, home in outputs.items()}
        deployment = _relinked(router, deployment, self.inputs, self.outputs)
        self.program = deployment.program
        self.route = Route(router.tuner, deployment, set())
        """What the graph's reports describe after a dispatch."""
        self.frames: OrderedDict[tuple[Any, ...], Frame] = OrderedDict()
        self._spares: dict[Hashable, deque[Any]] = defaultdict(lambda: deque(maxlen=2))

    def frame(self, inputs: Storages, outputs: Storages) -> Frame:
        """Move the tensors to their homes, and bind their buffers."""
        # Eager use makes new tensors for every run. They inherit dead ones' buffers, whose frames exist.
        for name, home in self.inputs.items():
            inputs[name].move(home, spares=self._spares["input", name])
        for name, home in self.outputs.items():
            outputs[name].move(home, keep=False, spares=self._spares["output", name])
        sources = {name: inputs[name].data for name, home in self.inputs.items() if home}
        targets = {name: outputs[name].data for name, home in self.outputs.items() if home}
        key = tuple(map(id, (*sources.values(), *targets.values())))  # A frame keeps its buffers alive.
        return remembered(self.frames, key, lambda: self.program.bind(sources, targets))


class Dispatcher:
    """What one graph remembers between dispatches. It does not keep the graph's router alive."""

    def __init__(self) -> None:
        self._bindings: OrderedDict[Hashable, Binding] = OrderedDict()
        self._output_types: dict[Hashable, Mapping[str, ValueType]] = {}
        self._tuned: OrderedDict[Hashable, bool] = OrderedDict()

    def output_types(self, router: Router, inputs: Storages) -> Mapping[str, ValueType]:
        """As much as the shapes of these inputs tell."""
        tuner = router.tuner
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

    def run(self, router: Router, inputs: Storages, outputs: Storages) -> None:
        for storage in inputs.values():
            storage.raise_error()
        binding = self.binding(router, inputs, outputs)
        results = None if binding is None else self._run_bound(router, binding, inputs, outputs)
        source = router.tuner.source
        if results is None:
            values = router.run([inputs[name].view() for name in source.inputs])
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

    def record(self, router: Router, inputs: Storages, outputs: Storages, encoder: Any) -> None:
        """The tensors are all fixed on the encoder's device."""
        for storage in inputs.values():
            storage.raise_error()
        binding = self.binding(router, inputs, outputs, insist=True)
        assert binding is not None
        binding.frame(inputs, outputs).record(encoder)
        router.latest = binding.route
        for storage in outputs.values():
            storage.error = None

    def plan(self, router: Router, inputs: Storages, outputs: Storages) -> Plan:
        binding = self.binding(router, inputs, outputs, insist=True)
        assert binding is not None
        router.latest = binding.route
        return binding.program.plan

    def binding(
        self, router: Router, inputs: Storages, outputs: Storages, *, insist: bool = False
    ) -> Binding | None:
        """Unless one insists, `None` where the graph's ordinary way, through host arrays, serves."""
        feed = self._feed(router, inputs)
        failover = router.route(list(feed.values())).failover
        base = failover.active
        # One tensor cannot go to two homes.
        counts = Counter(inputs.values())
        fixed_inputs = {name: each.home for name, each in inputs.items() if each.fixed or counts[each] > 1}
        fixed_outputs = {name: each.home for name, each in outputs.items() if each.fixed}
        resident = any(fixed_inputs.values()) or any(fixed_outputs.values())
        # The ordinary way is also the one that tries a failed device again.
        if not insist and (failover.avoided or not (resident or base.program.memories)):
            for storage in inputs.values():
                if not storage.fixed:
                    storage.move(None)
            return None

        def bind() -> Binding:
            deployment = base
            # A buffer on a device needs static types, which a plan for open shapes lacks.
            is_general = router.tuner.is_open and not base.instance.fixed
            if (resident and is_general) or _may_change_plan(router, base, fixed_inputs, fixed_outputs):
                shaped = feed or {name: _blank(storage) for name, storage in inputs.items()}
                deployment = router.resident(
                    shaped, _on_devices(fixed_inputs), _on_devices(fixed_outputs), real=False
                )
            return Binding(router, deployment, fixed_inputs, fixed_outputs)

        spaces = (
            tuple((name, home and home.space) for name, home in each.items())
            for each in (fixed_inputs, fixed_outputs)
        )
        return remembered(self._bindings, (base, _signature(router, feed), *spaces), bind)

    def forget(self, buffer: Any) -> None:
        for binding in self._bindings.values():
            for key in [key for key in binding.frames if id(buffer) in key]:
                del binding.frames[key]

    def _run_bound(
        self, router: Router, binding: Binding, inputs: Storages, outputs: Storages
    ) -> dict[str, Any] | None:
        """The outputs that arrive on the host; `None` if the device failed, or refused these values."""
        model = binding.program.model
        router.latest = binding.route
        try:
            frame = binding.frame(inputs, outputs)
            results = frame.run(
                [None if binding.inputs[name] else inputs[name].data for name in model.inputs]
            )
        except (DeviceError, StepRefusal) as error:
            logger.info("dispatching through the host, where the work can go to another device: %s", error)
            binding.frames.clear()
            return None
        return dict(zip(model.outputs, results, strict=True))

    def _feed(self, router: Router, inputs: Storages) -> dict[str, np.ndarray]:
        """Inputs to choose a plan by. Only shapes matter, unless the graph has yet to be tuned for them."""
        tuner = router.tuner
        if router.latest is not None and not tuner.is_open:
            return {}
        shapes = {name: inputs[name].descriptor.shape for name in tuner.source.inputs}
        feed = {name: _blank(inputs[name]) for name in shapes}
        feed |= {name: inputs[name].read() for name in tuner.shape_inputs}
        if (signature := _signature(router, feed)) not in self._tuned:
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


def _signature(router: Router, feed: Mapping[str, np.ndarray]) -> Hashable:
    tuner = router.tuner
    return *(feed[name].shape for name in tuner.open_inputs), *(
        feed[name].tobytes() for name in tuner.shape_inputs
    )


def remembered(recent: OrderedDict[Any, V], key: Hashable, make: Callable[[], V], most: int = 8) -> V:
    """The entry for the key, made if need be, in a cache of those used last."""
    if key not in recent:
        recent[key] = make()
        if len(recent) > most:
            recent.popitem(last=False)
    recent.move_to_end(key)
    return recent[key]


def _on_devices(homes: Homes) -> dict[str, Device]:
    return {name: home for name, home in homes.items() if home}


def _natural_homes(deployment: Deployment) -> tuple[Homes, Homes]:
    """Where the plan first reads each input, and where it writes each output."""
    model, subgraphs = deployment.program.model, deployment.program.plan.subgraphs
    readers = {name: home_of(each.device) for each in reversed(subgraphs) for name in each.inputs}
    writers = {name: home_of(each.device) for each in subgraphs for name in each.outputs}
    inputs = {name: None if name in model.outputs else readers.get(name) for name in model.inputs}
    return inputs, {name: writers.get(name) for name in model.outputs}


def _may_change_plan(router: Router, base: Deployment, inputs: Homes, outputs: Homes) -> bool:
    """Whether tensors that are fixed on devices could make another plan cheaper than that for host arrays.

    They cannot where they only spare that plan its copies, or where the caller has dictated the placement.
    """
    terms = router.tuner.terms
    if terms.inventory.has_preference or terms.options.plan is not None or len(terms.inventory.allowed) == 1:
        return False
    return any(
        home is not None and home != natural.get(name, home)
        for fixed, natural in zip((inputs, outputs), _natural_homes(base), strict=True)
        for name, home in fixed.items()
    )


def _relinked(router: Router, deployment: Deployment, inputs: Homes, outputs: Homes) -> Deployment:
    """The same compiled subgraphs, with the transfers that these homes need."""
    program, plan = deployment.program, deployment.program.plan
    sources, targets = _on_devices(inputs), _on_devices(outputs)
    residence = Residence(
        *(tuple((name, home.space) for name, home in each.items()) for each in (sources, targets))
    )
    if residence == program.residence:
        return deployment
    instance = dataclasses.replace(deployment.instance, residence=residence)
    homes = [*sources.values(), *targets.values()]
    devices = list(dict.fromkeys((*(each.device for each in plan.subgraphs), *homes)))
    free = {name: {device.id: 0.0} for name, device in plan.placement.items()}
    priced = {dataclasses.replace(each, predicted=0.0): each for each in plan.transfers}
    needed = arrange(skeleton(instance, devices, free), groups_of(plan)).transfers
    plan = dataclasses.replace(plan, transfers=tuple(priced.get(each, each) for each in needed))
    program = Compiler(router.tuner.terms.store, homes).link(instance, plan, program.executables)
    return dataclasses.replace(deployment, instance=instance, program=program)
