"""Feeds a stream's steps to a device that takes only static shapes, in chunks that a few plans cover."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from trivium.graph.padding import Padding
from trivium.graph.padding.chunks import Chunking
from trivium.graph.state.caches import Cache
from trivium.providers.growing import GrowingArray, room_for
from trivium.runtime.state import Held, fetch
from trivium.tuner import policy
from trivium.tuner.phases import wants_chunks
from trivium.tuner.tuner import Tuner

logger = logging.getLogger(__name__)

Values = dict[str, Any]
Take = Callable[[Values], tuple[Values, Values]]
"""Takes a step on all of its inputs, and gives its results and the renewed state."""


class Chunks:
    """A chunk has one position or `PROMPT_CHUNK`, and its caches have room for a power of two."""

    def __init__(self, chunking: Chunking, shortened: Collection[str]) -> None:
        """`shortened` are the outputs that the plans compute for their last position alone."""
        self._chunking, self._shortened = chunking, shortened
        self._wanted: dict[tuple[int, int, int], bool] = {}

    def read(self, tuner: Tuner, feed: Values, take: Take, step: Take) -> tuple[Values, Values] | None:
        """The step's results and renewed state, or `None` if it should be taken whole.

        `take` runs a chunk on the plans of `tuner`. `step` takes any step, in whichever way suits it.
        """
        chunking = self._chunking
        if (cached := chunking.cached(feed)) is None:
            return None
        length = feed[chunking.counter].shape[1]
        size = 1 if length == 1 else policy.PROMPT_CHUNK
        # A padded chunk's last position is not the prompt's, so that one is left to be a token.
        positions = range(length - bool(self._shortened and length % size))
        parts = [positions[start : start + size] for start in positions[::size]]
        needed = cached + len(parts) * size
        room = int(min(room_for(1 << (needed - 1).bit_length(), 0), chunking.most_room))
        if room < needed or not self._is_wanted(tuner, feed, parts, size, room):
            return None
        state = {each.input: _widened(feed[each.input], each, room) for each in chunking.caches}
        answers: list[Values] = []
        for part in parts:
            results, state = take(feed | state | chunking.chunk(feed, part, size, room))
            answers.append(self._cut(results, len(part)))
            if Padding.is_spoilt(answers[-1]):
                logger.info("a chunk's answer has a NaN, so the step is taken as it came")
                return None
        state = self._narrowed(state, cached + len(positions))
        if len(positions) < length:
            results, state = step(feed | state | chunking.chunk(feed, range(length)[-1:], 1, cached + length))
            answers.append(results)
        return self._joined(answers), state

    def _is_wanted(self, tuner: Tuner, feed: Values, parts: list[range], size: int, room: int) -> bool:
        key = size, room, len(parts).bit_length()
        if key not in self._wanted:
            whole = {
                name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray | Held)
            }
            chunk = whole | {n: x.shape for n, x in self._chunking.chunk(feed, parts[0], size, room).items()}
            chunk |= {each.input: _resized(whole[each.input], each, room) for each in self._chunking.caches}
            self._wanted[key] = wants_chunks(tuner, chunk, len(parts), whole)
        return self._wanted[key]

    def _cut(self, results: Values, length: int) -> Values:
        axes = {name: axis for name, axis in self._chunking.outputs.items() if name in results}
        return results | {
            name: results[name][(*[slice(None)] * axis, slice(length))] for name, axis in axes.items()
        }

    def _joined(self, answers: list[Values]) -> Values:
        return answers[-1] | {
            name: np.concatenate([each[name] for each in answers], axis)
            for name, axis in self._chunking.outputs.items()
            if name in answers[-1] and name not in self._shortened
        }

    def _narrowed(self, state: Values, length: int) -> Values:
        """The caches at their real length. Each keeps its room, so the next chunk need not copy it."""
        caches = self._chunking.caches
        held = [state[each.input] for each in caches]
        arrays = fetch([each.value if isinstance(each.value, np.ndarray) else each for each in held])
        return {
            cache.input: Held(value := GrowingArray(array, cache.axis, length), value.shape, each.frames)
            for cache, each, array in zip(caches, held, arrays, strict=True)
        }


def _widened(held: Held, cache: Cache, room: int) -> Held:
    """The cache with spare positions at its end. The original stays good, whatever becomes of this."""
    shape, value = _resized(held.shape, cache, room), held.value
    if isinstance(value, GrowingArray) and value.room.shape == shape:
        return Held(value.room, shape, held.frames)
    (array,) = fetch([held])
    widened = GrowingArray(np.zeros(shape, array.dtype), cache.axis, held.shape[cache.axis])
    widened.array[...] = array
    return Held(widened.room, shape, held.frames)


def _resized(shape: tuple[int, ...], cache: Cache, room: int) -> tuple[int, ...]:
    return (*shape[: cache.axis], room, *shape[cache.axis + 1 :])
