"""Finds the kernels for a request to a subgraph with open dimensions, and compiles them if there are none."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model
from trivium.graph.passes.fold import fold
from trivium.graph.state.caches import Cache
from trivium.graph.symbolic import Lengths, infer_sizes
from trivium.graph.symbolic.expressions import Inexpressible
from trivium.providers.refusal import RefusedValuesError
from trivium.providers.wgpu.executable import Shapes
from trivium.providers.wgpu.ir.sizes import Assumptions, Numbers
from trivium.providers.wgpu.loaded import Loaded, Sized
from trivium.providers.wgpu.values import Values

logger = logging.getLogger(__name__)

_MOST_COMPILES = 24
_MOST_SHAPES = 64
"""Each of these saves a later request about 0.2 ms."""


class OpenShapes:
    """Call it with the inputs' shapes. One compile serves all requests that meet what it assumed."""

    def __init__(
        self, model: Model, compile: Callable[[Values], Loaded], caches: Sequence[Cache] = ()
    ) -> None:
        self._model, self._sizes, self._compile, self._caches = model, infer_sizes(model), compile, caches
        if obstacle := next(iter(self._sizes.unknown.values()), None):
            raise UnsupportedError(f"wgpu needs sizes that follow from the inputs' shapes, but {obstacle}.")
        self._compiles: OrderedDict[Assumptions, Loaded] = OrderedDict()
        self._recent: OrderedDict[Shapes, Sized] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, shapes: Shapes) -> Sized:
        with self._lock:
            if shapes not in self._recent:
                try:
                    self._recent[shapes] = self._size(dict(zip(self._model.inputs, shapes, strict=True)))
                except UnsupportedError as error:
                    raise RefusedValuesError(str(error)) from error
                if len(self._recent) > _MOST_SHAPES:
                    self._recent.popitem(last=False)
            self._recent.move_to_end(shapes)
            return self._recent[shapes]

    def _size(self, shapes: dict[str, tuple[int, ...]]) -> Sized:
        if (lengths := self._sizes.lengths(shapes)) is not None:
            try:
                return self._general(lengths)
            except Inexpressible as error:
                logger.debug("compiling for exact shapes, since an operation %s", error)
        # The request is unusual, as when an open size of 1 is broadcast, or else it is invalid.
        return self._compile(Values(fold(self._model, shapes=shapes), caches=self._caches)).sized(Numbers())

    def _general(self, lengths: Lengths) -> Sized:
        for assumptions in reversed(self._compiles):
            if numbers := assumptions.numbers(lengths):
                self._compiles.move_to_end(assumptions)
                return self._compiles[assumptions].sized(numbers)
        logger.debug("compiling for sizes like %s", {str(symbol): n for symbol, n in lengths.items()})
        assumptions = Assumptions(lengths)
        loaded = self._compile(Values(self._model, self._sizes, assumptions, self._caches))
        self._compiles[assumptions] = loaded
        if len(self._compiles) > _MOST_COMPILES:
            self._compiles.popitem(last=False)
        numbers = assumptions.numbers(lengths)
        assert numbers is not None
        return loaded.sized(numbers)
