"""The state that a stream starts from: zeros, and caches with nothing in them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from trivium.graph.errors import DataError
from trivium.graph.model import Carried, Model
from trivium.graph.state.caches import find_caches
from trivium.graph.symbolic import Expression, Sizes, Symbol, evaluate, infer_sizes

Shapes = Mapping[str, tuple[int, ...]]


class InitialState:
    def __init__(self, model: Model) -> None:
        """`model` is folded, and has its `carried`."""
        self._model = model
        self._growing = {cache.input: cache.axis for cache in find_caches(model, model.carried)}

    def zeros(self, carried: Carried, known: Shapes) -> np.ndarray:
        """`known` has the shapes of the first step's other inputs, which decide the open sizes."""
        name, type = carried.input, self._model.types[carried.input]
        if carried.output is None:
            raise DataError(
                f"input {name!r} ({type}) is missing. No output feeds it, so give it once: it then stays."
            )
        shape = [self._size(carried, axis, known) for axis in range(len(type.shape or ()))]
        if type.shape is None or None in shape or type.dtype == object:
            raise DataError(
                f"input {name!r} is {type}, and the other inputs do not tell what it starts as. "
                "Give it in the first call."
            )
        return np.zeros([size for size in shape if size is not None], type.dtype)

    def _size(self, carried: Carried, axis: int, known: Shapes) -> int | None:
        name, declared = carried.input, self._model.types[carried.input].shape or ()
        label = declared[axis]
        if isinstance(label, int):
            return label
        if self._growing.get(name) == axis or re.search("past|cache_len", label or ""):
            return 0
        size = self._sizes.shapes[name][axis]
        lengths = {Symbol(other, at): n for other, shape in known.items() for at, n in enumerate(shape)}
        if not isinstance(size, Expression) or size.symbols <= lengths.keys():
            return evaluate(size, lengths)
        after = self._sizes.shapes.get(carried.output or "")
        if after is not None and after[axis] != size and "batch" not in (label or ""):
            return 0  # It changes from step to step, as a window's length does.
        for other, shape in known.items():
            if label in (labels := self._model.types[other].shape or ()) and label is not None:
                return shape[labels.index(label)]
        is_only_open = sum(not isinstance(each, int) for each in declared) == 1
        if re.search("seq|len", label or ""):
            return 0
        if "batch" in (label or "") or axis == 0 or (is_only_open and not re.search("past|cache", name)):
            return next((shape[0] for shape in known.values() if len(shape) > 1), None)
        return None

    @cached_property
    def _sizes(self) -> Sizes:
        return infer_sizes(self._model)
