"""What a stream carries between steps, with each tensor in the memory where it was last written."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trivium.graph.model import ValueType
from trivium.providers.growing import GrowingArray
from trivium.providers.interface import Buffer, Executable, Memory
from trivium.runtime.frame import Frame

Frames = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Frame]]
"""One stream's frames, by program and then by the buffers that they are bound to."""


@dataclass(frozen=True)
class Home:
    """Where and how a program wants one state."""

    space: str
    memory: Memory | None
    """`None` for the host."""
    type: ValueType
    is_renewed: bool
    """Whether each step writes it."""
    growing_axis: int | None
    """Set if steps append to it in place, in a layout that only the provider knows."""


@dataclass(frozen=True, eq=False, slots=True)
class Resident:
    """A state on a device. A step reads `buffer` and writes `spare`, so one that fails changes nothing."""

    home: Home
    buffer: Buffer
    spare: Buffer | None


@dataclass(eq=False, slots=True)
class Held:
    """Stands for a carried tensor among a request's inputs or outputs. It may move, but it never changes.

    It is good until a step has been taken on its successor. Whoever keeps a request makes a deep copy of it
    anyway, and the deep copy of this is a plain array.
    """

    value: np.ndarray | GrowingArray | Resident
    shape: tuple[int, ...]
    frames: Frames

    def __deepcopy__(self, memo: object) -> np.ndarray:
        return fetch([self])[0]


@dataclass(frozen=True)
class Phase:
    """What the plans for one kind of step have from the rest of their graph."""

    name: str
    executables: weakref.WeakValueDictionary[object, Executable]
    """Shared by all phases, so that they hold one copy of the weights where their subgraphs agree."""
    handover: dict[str, Home] = field(default_factory=dict)
    """Where the steps that follow want the state. Moving it there counts towards a plan's time."""
    destinations: dict[str, str] = field(default_factory=dict)
    """The memory spaces of the handover or, until there is one, those that are expected."""
    rooms: dict[str, int] = field(default_factory=dict)
    """The bytes to set aside for each cache, in all streams together."""


def fetch(values: Sequence[Any]) -> list[Any]:
    """The values, with a copy on the host for each that is held. Each device is waited for once."""
    arrays, spaces = list(values), dict[Memory, dict[int, Buffer]]()
    for at, each in enumerate(values):
        if not isinstance(each, Held):
            continue
        if isinstance(value := each.value, Resident):
            assert value.home.memory is not None
            spaces.setdefault(value.home.memory, {})[at] = value.buffer
        else:
            arrays[at] = (value.array if isinstance(value, GrowingArray) else value).copy()
    for memory, buffers in spaces.items():
        for at, array in zip(buffers, memory.download_all(list(buffers.values())), strict=True):
            arrays[at] = array
    return arrays


def settle(state: Mapping[str, Held], homes: Mapping[str, Home]) -> None:
    """Move each value that is not in its home. Such a move passes through the host."""
    strays = {name: held for name, held in state.items() if not _is_at(held.value, homes[name])}
    _bring_to_host(held for held in strays.values() if not isinstance(held.value, np.ndarray))
    for name, held in strays.items():
        home, array = homes[name], held.value
        assert isinstance(array, np.ndarray)
        held.frames.clear()
        if home.memory is not None:
            buffer = home.memory.allocate(home.type)
            home.memory.upload(array, buffer)
            held.value = Resident(home, buffer, home.memory.allocate(home.type) if home.is_renewed else None)
        elif home.growing_axis is not None:
            held.value = GrowingArray.of(array, home.growing_axis)


def _bring_to_host(values: Iterable[Held]) -> None:
    values = list(values)
    for held, array in zip(values, fetch(values), strict=True):
        held.value = array


def _is_at(value: np.ndarray | GrowingArray | Resident, home: Home) -> bool:
    if isinstance(value, Resident):
        own = value.home
        return own is home or (own.space, own.type, own.growing_axis) == (
            home.space,
            home.type,
            home.growing_axis,
        )
    return home.memory is None and isinstance(value, GrowingArray) == (home.growing_axis is not None)
