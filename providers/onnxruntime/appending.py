"""Runs a session with one buffer for each cache's past and present, which `GroupQueryAttention` allows."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from trivium.graph.model import Model
from trivium.graph.state.caches import GROUP_QUERY, Cache
from trivium.graph.symbolic import Expression, Size, evaluate, infer_sizes
from trivium.providers.forks import in_engine
from trivium.providers.growing import GrowingArray
from trivium.providers.interface import HostExecutable
from trivium.providers.onnxruntime import engine

_TOTAL = 6
"""The position of the operator's `total_sequence_length`."""


def appending(device: str, model: Model, session: Any, caches: Sequence[Cache]) -> HostExecutable | None:
    """Nothing but the operator may see that there is room."""
    totals = {}
    for cache in caches:
        writer = model.producers[cache.output]
        is_private = len(model.readers[cache.input]) == 1 and cache.output not in model.readers
        if (writer.domain, writer.op_type) != GROUP_QUERY or not is_private:
            return None
        totals[cache] = writer.inputs[_TOTAL]
    types = [model.types[name] for name in (*model.inputs, *model.outputs)]
    if any(type.dtype is None or type.dtype.kind not in "biuf" for type in types):
        return None
    # The engine would refuse a buffer that is longer than the file declares.
    if any(isinstance((model.types[cache.input].shape or ())[cache.axis], int) for cache in caches):
        return None
    known = {**infer_sizes(model).values, **model.constants}
    if not all(name in known or name in model.inputs for name in totals.values()):
        return None
    lengths = {name: known[name].item() if name in known else name for name in totals.values()}
    return _Appending(device, model, session, totals, lengths)


class _Appending(HostExecutable):
    def __init__(
        self,
        device: str,
        model: Model,
        session: Any,
        totals: dict[Cache, str],
        lengths: dict[str, Size | str],
    ) -> None:
        """`lengths` gives each of the `totals` as a size, or as the name of the input that holds it."""
        self._device, self._session, self._totals, self._lengths = device, session, totals, lengths
        self._inputs = model.inputs
        caches = {name for cache in totals for name in (cache.input, cache.output)}
        self._plain_inputs = [name for name in model.inputs if name not in caches]
        self._plain_outputs = [name for name in model.outputs if name not in caches]
        results = [*self._plain_outputs, *(cache.output for cache in totals)]
        self._order = [results.index(name) for name in model.outputs]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        given = dict(zip(self._inputs, inputs, strict=True))
        lengths = {name: _number(size, given) for name, size in self._lengths.items()}
        presents = [
            (past := given[cache.input]).extended(max(lengths[total], past.length))
            for cache, total in self._totals.items()
        ]
        try:
            with in_engine:
                plain = self._compute(given, presents)
        except Exception as error:
            raise engine.translate(error, self._device, running=True) from error
        results = [*plain, *presents]
        return [results[at] for at in self._order]

    def _compute(self, given: dict[str, Any], presents: list[GrowingArray]) -> list[Any]:
        """Binding each cache would take longer than all else here, so the first one keeps the binding."""
        kept = presents[0].views.get(_Appending)
        if kept is None:
            kept = presents[0].views[_Appending] = weakref.WeakKeyDictionary()
        rooms = [each.room for each in presents]
        # It is taken out, so that one whose run fails is not used again.
        binding, bound = kept.pop(self, (None, ()))
        if binding is None or not all(map(operator.is_, rooms, bound)):
            binding = self._bind(rooms)
        for name in self._plain_inputs:
            binding.bind_cpu_input(name, given[name])
        self._session.run_with_iobinding(binding, engine.RUN_OPTIONS.get())
        values = binding.get_outputs_as_ortvaluevector()
        outputs = [values[index].numpy() for index in range(len(self._plain_outputs))]
        for name in self._plain_outputs:
            binding.bind_output(name)  # Or else the next step would write into the caller's array.
        kept[self] = binding, rooms
        return outputs

    def _bind(self, rooms: list[np.ndarray]) -> Any:
        binding = self._session.io_binding()
        for name in self._plain_outputs:
            binding.bind_output(name)
        for cache, room in zip(self._totals, rooms, strict=True):
            value = engine.load().OrtValue.ortvalue_from_numpy(room)
            binding.bind_ortvalue_input(cache.input, value)
            binding.bind_ortvalue_output(cache.output, value)
        return binding


def _number(size: Size | str, given: dict[str, Any]) -> int:
    if isinstance(size, str):
        return int(given[size].flat[0])
    symbols = size.symbols if isinstance(size, Expression) else ()
    return evaluate(size, {each: given[each.input].shape[each.axis] for each in symbols})
