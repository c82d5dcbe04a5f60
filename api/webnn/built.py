"""The graph that a builder gives: it reports by WebNN operation, and may read constants in device memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trivium import progress
from trivium.compiled import Graph
from trivium.graph.model import ValueType
from trivium.inputs import Inputs
from trivium.tuner.options import CompileOptions
from trivium.tuner.samples import make_up
from trivium.tuner.tuner import Tuner
from trivium.webnn.descriptors import Descriptor, as_data_type
from trivium.webnn.lowering import Lowered
from trivium.webnn.storage import Storage

if TYPE_CHECKING:
    from trivium.webnn.context import WebnnContext


class BuiltGraph(Graph):
    def __init__(
        self,
        context: WebnnContext,
        lowered: Lowered,
        options: CompileOptions,
        samples: list[Mapping[str, Any]],
    ) -> None:
        model = lowered.model
        self._context = context
        self._origins, self._resident, self._model_outputs = (
            lowered.origins,
            lowered.resident,
            lowered.outputs,
        )
        given = Inputs({name: model.types[name] for name in model.inputs if name not in self._resident})
        if self._resident:
            shapes = {name: model.types[name].sizes for name in model.inputs}
            feeds = [make_up(model, shapes, seed) for seed in range(len(samples) or 2)]
            for feed, sample in zip(feeds, samples, strict=False):
                feed.update(zip(given.types, given.check(sample), strict=True))
            samples = [feed | {name: _like_weights(feed[name]) for name in self._resident} for feed in feeds]
        with progress.shown(options.budget) as clock:
            super().__init__(Tuner(model, context._inventory, options, context._cache), samples, clock)
        self._inputs, self._output_names = given, tuple(lowered.outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not self._resident:
            return super().run(inputs)
        sources, targets = self._storages(fixed=True)
        for storage, array in zip(sources.values(), self._inputs.check(inputs), strict=True):
            storage.data = array
        self._context._submit(self, sources, targets, wait=True)
        return {name: storage.view() for name, storage in targets.items()}

    @property
    def outputs(self) -> dict[str, ValueType]:
        return {name: self._source.types[own] for name, own in self._model_outputs.items()}

    @property
    def device_for_operations(self) -> dict[str, str]:
        """The kind of device that runs each operation, by label, else by operator and place: `conv2d_2`."""
        by_node = super().device_for_operations
        kinds = {
            name: kind
            for name, origin in self._origins.items()
            if (kind := next((by_node[node] for node in origin.nodes if node in by_node), None))
        }
        # An operation that needed no node of its own counts as absorbed by a neighbour.
        absorbed = [
            name for name, origin in self._origins.items() if name not in kinds and not origin.constant
        ]
        for name in (*reversed(absorbed), *absorbed):
            if kind := next((kinds[each] for each in self._origins[name].neighbours if each in kinds), None):
                kinds.setdefault(name, kind)
        kinds |= {name: "cpu" for name in absorbed if name not in kinds}
        return {name: kinds[name] for name in self._origins if name in kinds}

    def close(self) -> None:
        super().close()
        self._resident = {}

    def _takes_replicas(self, inputs: Mapping[str, Any]) -> bool:
        return not self._resident

    def _storages(self, *, fixed: bool) -> tuple[dict[str, Storage], dict[str, Storage]]:
        """Inputs and outputs on the host, without data."""

        def blank(type: ValueType) -> Storage:
            storage = Storage(Descriptor(type.sizes, as_data_type(type.dtype)))
            storage.fixed = fixed
            return storage

        inputs, outputs = (
            {name: blank(type) for name, type in each.items()} for each in (self.inputs, self.outputs)
        )
        return inputs, outputs


def _like_weights(array: np.ndarray) -> np.ndarray:
    """Values to verify with in place of weights that stay on their device.

    Filters of unit length keep a deep network's values in range, and vectors, which may be variances, are
    positive.
    """
    if array.dtype.kind != "f":
        return array
    random = np.random.default_rng(array.size)
    if array.ndim < 2:
        return np.asarray(random.uniform(0.1, 1, array.shape), array.dtype)
    return (random.standard_normal(array.shape) / math.sqrt(array[0].size)).astype(array.dtype)
