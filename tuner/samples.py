"""Makes up inputs for a model when the caller gives none."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.tuner.verify.accuracy import is_float

Feed = Mapping[str, Any]
"""Values by name."""


class UnfitSamples(DataError):
    """Inputs to tune on could not be made up, or the reference rejected them."""


_MOST_BYTES = 4 << 30
_SETTING_SIZE = 16
_KEEPS_VALUES = {"Reshape", "Cast", "Identity", "Squeeze", "Unsqueeze", "Flatten", "Transpose"}


def guess_shapes(model: Model, open_size: int = 64) -> dict[str, tuple[int, ...]]:
    """The declared shape of each tensor input, with 1 for an open batch and `open_size` for other axes."""
    shapes = {}
    for name in model.inputs:
        type = model.types[name]
        if type.container is None:
            shapes[name] = tuple(
                size if isinstance(size, int) else open_size if axis and "batch" not in str(size) else 1
                for axis, size in enumerate((1,) if type.shape is None else type.shape)
            )
    return shapes


def make_up(model: Model, shapes: Mapping[str, tuple[int, ...]], seed: int = 0) -> dict[str, Any]:
    """Seeded inputs. Floats are normal for even seeds, and positive for odd ones, for roots and logs."""
    random = np.random.default_rng(seed)
    feed = {}
    for name in model.inputs:
        dtype = model.types[name].dtype
        if dtype is None or name not in shapes:
            raise UnfitSamples(f"input {name!r} is a {model.types[name]}, which cannot be made up. Give it.")
        shape = shapes[name]
        if math.prod(max(size, 1) for size in shape) * dtype.itemsize > _MOST_BYTES:
            raise UnfitSamples(f"input {name!r} has shape {shape}, which is too large to make up. Give it.")
        if is_float(dtype):
            values = random.uniform(0.1, 1, shape) if seed % 2 else random.standard_normal(shape)
        elif dtype.kind == "O":
            values = np.full(shape, "text", dtype=object)
        elif dtype == np.bool_:
            values = random.random(shape) < (1 if "mask" in name else 0.5)
        elif "length" in name and len(shape) <= 1:
            values = np.full(shape, max((each[1] for each in shapes.values() if len(each) > 1), default=1))
        else:
            values = random.integers(*_integer_range(model, name, dtype), shape)
        feed[name] = np.asarray(values).astype(dtype)
    return feed


def made_up_feeds(model: Model, shapes: Mapping[str, tuple[int, ...]], values: Feed) -> list[Feed]:
    """One feed of each sort, with these `values` as they are."""
    return [make_up(model, shapes, seed) | dict(values) for seed in range(2)]


def rearranged(model: Model, feed: Feed, count: int) -> list[Feed]:
    """Other inputs with the same shapes and the same values in another order, if any has enough of them.

    Small inputs, which hold settings and sizes, stay as they are, and so do masks.
    """
    movable = [
        name
        for name in model.inputs
        if isinstance(feed[name], np.ndarray) and feed[name].size > _SETTING_SIZE and "mask" not in name
    ]
    random = np.random.default_rng(0)
    return [
        {**feed, **{n: random.permutation(feed[n], int(np.argmax(feed[n].shape))).copy() for n in movable}}
        for _ in range(count if movable else 0)
    ]


def _integer_range(model: Model, name: str, dtype: np.dtype[Any]) -> tuple[int, int]:
    """Any row of a table that the input indexes; any byte of an image; else 1, which is seldom invalid."""
    names, rows = [name], []
    while names:
        current = names.pop()
        for reader in model.readers.get(current, ()):
            if reader.op_type in _KEEPS_VALUES and reader.inputs[0] == current:
                names += reader.writes
            elif reader.op_type == "Gather" and reader.inputs[1] == current:
                table = model.types[reader.inputs[0]].shape or ()
                axis = reader.attributes.get("axis", 0)
                size = table[axis] if -len(table) <= axis < len(table) else None
                rows.append(size if isinstance(size, int) and size > 0 else 1)
    if rows:
        return 0, min(rows)
    if dtype in (np.uint8, np.int8) and "mask" not in name:
        return 1, int(np.iinfo(dtype).max) + 1
    return 1, 2
