"""Pads and merges requests, and cuts the results back, where the analysis allows it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from trivium.graph.model import Model
from trivium.graph.padding.analysis import OpenAxis, analyse
from trivium.graph.symbolic import Lengths, Obstacle, Symbol, infer_sizes
from trivium.graph.symbolic.expressions import depends_on

Values = Mapping[str, Any]
"""Inputs or outputs by name."""

_JUNK_LENGTH = 3


class Padding:
    """What can be done with the requests of a folded model. It is safe to share between threads."""

    def __init__(self, model: Model) -> None:
        self.sizes = infer_sizes(model)
        self.axes: Mapping[Symbol, OpenAxis] = {
            each: analyse(self.sizes, each) for each in self.sizes.symbols
        }
        self.paddable = tuple(symbol for symbol, axis in self.axes.items() if axis.obstacle is None)
        independent = [symbol for symbol in self.paddable if self.axes[symbol].coupling is None]
        self.rows = min(independent, key=lambda symbol: symbol.axis, default=None)
        """The open size along which requests can be joined."""
        self._model = model
        self._growing = {
            (name, symbol): [
                at for at, size in enumerate(self.sizes.shapes.get(name, ())) if depends_on(size, symbol)
            ]
            for name in (*model.inputs, *model.outputs)
            for symbol in self.paddable
        }

    @cached_property
    def why_not_rows(self) -> Obstacle | None:
        if self.rows is not None:
            return None
        if not self.axes:
            return Obstacle("the model", "has no open size")
        return self.axes[min(self.axes, key=lambda symbol: symbol.axis)].coupling

    def lengths(self, feed: Values) -> dict[Symbol, int] | None:
        """Every open size of a request, or `None` if it must run as it is."""
        shapes = {name: feed[name].shape for name in self._model.inputs if name in self.sizes.shapes}
        lengths = self.sizes.lengths(shapes)
        return lengths if lengths is not None and all(lengths[symbol] for symbol in self.paddable) else None

    def can_pad(self, feed: Values, symbol: Symbol) -> bool:
        """Whether this request allows it too. A mask hides padding only beside something that it shows."""
        axis = self.axes[symbol]
        if axis.obstacle is not None or axis.mask is None:
            return axis.obstacle is None
        mask, (along,) = feed[axis.mask], self._growing[axis.mask, symbol]
        return mask.size > 0 and bool((mask.take(0, along) == 1).all())

    def pad(
        self, feed: Values, lengths: Lengths, junk: np.random.Generator | None = None
    ) -> dict[str, Any] | None:
        """The request grown to these sizes, or `None` if it cannot be.

        The padding repeats the last real element, so that it holds valid tokens and finite numbers.
        """
        current, padded = self.lengths(feed), dict(feed)
        if current is None:
            return None
        for symbol, length in lengths.items():
            if length == current[symbol]:
                continue
            if length < current[symbol] or not self.can_pad(padded, symbol):
                return None
            current[symbol] = length
            shapes = self.sizes.input_shapes(current)
            if self.sizes.lengths(shapes) != current:
                return None
            for name, shape in shapes.items():
                for axis in self._growing[name, symbol]:
                    padded[name] = self._extended(name, padded[name], symbol, axis, shape[axis], junk)
        return padded

    def cut(self, outputs: Values, feed: Values) -> dict[str, Any]:
        """The outputs of a padded request, cut back to those of `feed`, which is the request as it came."""
        return self._cut(outputs, self._checked_lengths(feed), 0)

    def kind(self, feed: Values, *, pad: bool = True) -> Hashable | None:
        """Equal for requests that `merge` takes together, and `None` for one that must run alone."""
        lengths, rows = self.lengths(feed), self.rows
        if lengths is None or rows is None:
            return None
        shared = [name for name in self._model.inputs if not self._growing[name, rows]]
        if not all(isinstance(feed[name], np.ndarray) and feed[name].dtype != object for name in shared):
            return None
        fixed = tuple(
            None if symbol == rows or (pad and self.can_pad(feed, symbol)) else length
            for symbol, length in lengths.items()
        )
        return fixed, *((feed[name].shape, feed[name].tobytes()) for name in shared)

    def merge(self, feeds: Sequence[Values]) -> dict[str, Any] | None:
        """One request with the rows of all, which are of one `kind`; `None` if the model cannot take it."""
        every, rows = list(map(self._checked_lengths, feeds)), self.rows
        assert rows is not None
        longest = {symbol: max(each[symbol] for each in every) for symbol in self.paddable if symbol != rows}
        padded = [each for feed in feeds if (each := self.pad(feed, longest)) is not None]
        if len(padded) < len(feeds):
            return None
        merged = dict(padded[0])
        for name in self._model.inputs:
            for axis in self._growing[name, rows]:
                merged[name] = np.ascontiguousarray(np.concatenate([each[name] for each in padded], axis))
        return None if self.lengths(merged) is None else merged

    def split(self, outputs: Values, feeds: Sequence[Values]) -> list[dict[str, Any]]:
        """Each request's own outputs, from those of the merged one, which may have been padded further."""
        assert self.rows is not None
        answers, start = [], 0
        for lengths in map(self._checked_lengths, feeds):
            answers.append(self._cut(outputs, lengths, start))
            start += lengths[self.rows]
        return answers

    @staticmethod
    def is_spoilt(outputs: Values) -> bool:
        """Whether cut outputs hold a NaN. A mask's zero does not hide an infinity, so run those unpadded."""
        arrays = [
            each for each in outputs.values() if isinstance(each, np.ndarray) and each.dtype.kind == "f"
        ]
        return any(each.size and np.isnan(each.max()) for each in arrays)

    def verify(
        self, feed: Values, run: Callable[[Values], Values], agree: Callable[[Any, Any], bool]
    ) -> bool:
        """Whether junk in the padding, and in rows before the request's own, leaves its answer as it is.

        It is `False` too if this request cannot be padded along each of `paddable`: try another.
        """
        lengths, random = self.lengths(feed), np.random.default_rng(0)
        if lengths is None:
            return False
        expected = run(feed)
        for symbol in self.paddable:
            # A model may take only some sizes, such as even ones.
            sizes = (lengths[symbol] + _JUNK_LENGTH, lengths[symbol] + 1, lengths[symbol] * 2)
            padded = next(filter(None, (self.pad(feed, {symbol: size}, random) for size in sizes)), None)
            if padded is None:
                return False
            answers = [self._cut(run(padded), lengths, 0)]
            if symbol == self.rows:
                answers.append(self._run_after_junk(padded, lengths, run))
            if not all(agree(each[name], expected[name]) for each in answers for name in expected):
                return False
        return True

    def _run_after_junk(
        self, padded: Values, lengths: Lengths, run: Callable[[Values], Values]
    ) -> dict[str, Any]:
        assert self.rows is not None
        moved, extra = dict(padded), self._checked_lengths(padded)[self.rows] - lengths[self.rows]
        for name in self._model.inputs:
            for axis in self._growing[name, self.rows]:
                moved[name] = np.roll(padded[name], -self.sizes.shape(name, lengths)[axis], axis)
        return self._cut(run(moved), lengths, extra)

    def _checked_lengths(self, feed: Values) -> dict[Symbol, int]:
        lengths = self.lengths(feed)
        if lengths is None:
            raise ValueError("this request can be neither padded nor merged")
        return lengths

    def _extended(
        self,
        name: str,
        array: np.ndarray,
        symbol: Symbol,
        axis: int,
        size: int,
        junk: np.random.Generator | None,
    ) -> np.ndarray:
        shape = (*array.shape[:axis], size - array.shape[axis], *array.shape[axis + 1 :])
        is_mask = any(each.mask == name for each in self.axes.values())
        if name == self.axes[symbol].mask or array.size == 0:
            filling = np.zeros(shape, array.dtype)
        elif junk is None or is_mask:
            filling = np.broadcast_to(array.take([-1], axis), shape)
        elif array.dtype.kind == "f":
            filling = (junk.uniform(0.5, 4, shape) * junk.choice(array.reshape(-1), shape)).astype(
                array.dtype
            )
        else:
            filling = junk.choice(array.reshape(-1), shape)
        return np.ascontiguousarray(np.concatenate([array, filling], axis))

    def _cut(self, outputs: Values, lengths: Lengths, first_row: int) -> dict[str, Any]:
        cut = dict(outputs)
        for name, array in outputs.items():
            if not isinstance(array, np.ndarray):
                continue
            if name in self.sizes.shapes:
                index = [slice(size) for size in self.sizes.shape(name, lengths)]
                for axis in self._growing[name, self.rows] if self.rows and first_row else ():
                    start = self.sizes.shape(name, {**lengths, self.rows: first_row})[axis]  # pyright: ignore
                    index[axis] = slice(start, start + index[axis].stop)
                array = array[(*index, ...)]
            cut[name] = array.copy()
        return cut
