"""Runs a binding that has one buffer for each cache's past and present, without copying the caches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from trivium.compiled import Graph, scheduler_of
from trivium.graph.model import Carried
from trivium.graph.state.caches import find_caches
from trivium.graph.state.stepping import Stepping
from trivium.inputs import Inputs
from trivium.providers.growing import GrowingArray


class SharedCaches:
    def __init__(self, graph: Graph, pairs: Mapping[str, str], buffers: Mapping[str, np.ndarray]) -> None:
        """`pairs` has the input whose memory each output shares, and `buffers` that memory by output."""
        scheduler = scheduler_of(graph)
        caches = find_caches(scheduler.model, (Carried(name, output) for output, name in pairs.items()))
        self._graph, self._inputs = graph, Inputs(graph.inputs)
        self._outputs = {each.input: each.output for each in caches}
        self._rooms = {
            each.input: GrowingArray(room := buffers[each.output], each.axis, room.shape[each.axis])
            for each in caches
        }
        carried = tuple(Carried(each.input, each.output) for each in caches)
        self._steps = scheduler.stream(Stepping(carried)) if caches else None

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """All the outputs. One that was written in place is its buffer."""
        if self._steps is None or feed.keys() != self._inputs.types.keys():
            return self._graph.run(feed)
        given = dict(zip(self._inputs.types, self._inputs.check(feed), strict=True))
        outputs = self._steps.step(given | self._rooms)
        state = self._steps.state(shared={name: each.room for name, each in self._rooms.items()})
        return outputs | {self._outputs[name]: array for name, array in state.items()}
