"""Turns the input flags into a model's inputs: read from files, or made up."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trivium.cli.files import is_standard, read_arrays
from trivium.cli.flags import InputFlags
from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.partitioner.wording import some
from trivium.reports import wording
from trivium.tuner.samples import guess_shapes


def read_inputs(model: Model, flags: InputFlags) -> dict[str, Any]:
    """What the files hold, by input name. It is not yet checked against the model."""
    if flags.shapes:
        raise DataError("--shape is for made-up inputs, and inputs from files have their own. Drop it.")
    given: dict[str, Any] = {}
    if flags.archive is not None:
        given = _named(model, flags.archive)
    for name, file in _assignments(model, "--input", flags.arrays or ()).items():
        content = read_arrays(Path(file).expanduser())
        if isinstance(content, dict):
            raise DataError(f"{file!r} is an .npz file, and --input takes one .npy array. Use --inputs.")
        given[name] = content
    return _restore_types(model, given)


def read_samples(model: Model, path: Path) -> list[dict[str, Any]]:
    """One for each file of a folder, or for each place along the leading axis of a file's arrays."""
    if path.is_dir():
        files = sorted(x for x in path.iterdir() if x.suffix.lower() in (".npz", ".npy") and x.name[0] != ".")
        if not files:
            raise DataError(f"the folder {str(path)!r} has no .npz or .npy file. Save one for each sample.")
        return [_restore_types(model, _named(model, each)) for each in files]
    arrays = _named(model, path)
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise DataError(
            f"the arrays in {str(path)!r} need one leading axis of samples, and their lengths are {counts}."
        )

    def sample(name: str, at: int) -> np.ndarray:
        """The leading axis is either an extra one, or the model's own batch axis."""
        declared = model.types[name].shape if name in model.types else None
        return (
            arrays[name][at : at + 1]
            if declared and len(declared) == arrays[name].ndim
            else arrays[name][at, ...]
        )

    return [_restore_types(model, {n: sample(n, at) for n in arrays}) for at in range(max(counts.values()))]


def _named(model: Model, path: Path) -> dict[str, np.ndarray]:
    content = read_arrays(path)
    if isinstance(content, dict) and list(content) == ["arr_0"] and len(model.inputs) == 1:
        content = content["arr_0"]
    return content if isinstance(content, dict) else {_only_input(model, str(path)): content}


def choose_shapes(model: Model, flags: InputFlags) -> dict[str, tuple[int, ...]]:
    """A shape for each input. A size given for a named dimension holds wherever that name appears."""
    given = {
        name: _parse_shape(model, name, text)
        for name, text in _assignments(model, "--shape", flags.shapes or ()).items()
    }
    # A decoder starts with an empty cache, and only then do guessed sizes agree with its mask's.
    named: dict[object, int] = {
        dimension: 0
        for name in model.inputs
        for dimension in model.types[name].shape or ()
        if re.fullmatch(r"past\w*", str(dimension))
    }
    named |= {
        dimension: size
        for name, shape in given.items()
        for dimension, size in zip(model.types[name].shape or (), shape, strict=False)
        if isinstance(dimension, str)
    }
    return {
        name: given[name]
        if name in given
        else tuple(map(named.get, model.types[name].shape or [None] * len(guess), guess))
        for name, guess in guess_shapes(model).items()
    }


def _assignments(model: Model, flag: str, texts: Sequence[str]) -> dict[str, str]:
    """`NAME=VALUE`, where either may contain `=`. The name of a model's only input may be left out."""
    names, values = (*model.inputs, *model.overridable), {}
    for text in texts:
        name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
        if name is None and "=" in text:
            unknown = text.partition("=")[0]
            raise DataError(f"{flag} names {unknown!r}, which is not an input. The model has {some(names)}.")
        value = text if name is None else text[len(name) + 1 :]
        name = name or _only_input(model, f"{flag} {text}")
        if name in values:
            raise DataError(f"{flag} gives {name!r} twice. Drop one.")
        values[name] = value
    return values


def _only_input(model: Model, subject: str) -> str:
    if len(model.inputs) != 1:
        raise DataError(
            f"{subject!r} names no input, and the model has {some(model.inputs) or 'none'}. "
            "Write --input NAME=FILE or --shape NAME=SIZES for each."
        )
    return model.inputs[0]


def _parse_shape(model: Model, name: str, text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[xX×,]\s*", text.strip("()[], "))
    if not all(re.fullmatch(r"[0-9]{1,12}", part) for part in parts):
        raise DataError(f"--shape gives {name!r} the sizes {text!r}; expected whole numbers, as in 1x128.")
    shape, type = tuple(map(int, parts)), model.types[name]
    declared = (None,) * len(shape) if type.shape is None else type.shape
    fits = len(shape) == len(declared) and all(
        size == each or not isinstance(each, int) for size, each in zip(shape, declared, strict=True)
    )
    if not fits or type.container is not None:
        raise DataError(f"--shape gives {name!r} the shape {wording.shape(shape)}; the model expects {type}.")
    return shape


def _restore_types(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """Undo what it takes to put sequences, and types such as bfloat16, into numpy's files."""
    values = dict(given)
    for name in model.inputs:
        type = model.types[name]
        if type.container is not None and f"{name}/0" in values:
            keys = itertools.takewhile(values.__contains__, (f"{name}/{i}" for i in itertools.count()))
            values[name] = [values.pop(key) for key in keys]
        elif name in values and type.dtype is not None and not is_standard(type.dtype):
            array = values[name]
            if array.dtype == np.dtype(f"V{type.dtype.itemsize}"):
                values[name] = array.view(type.dtype)
            elif array.dtype.kind in "fiu":
                narrowed = array.astype(type.dtype)
                if np.array_equal(narrowed.astype(array.dtype), array, equal_nan=True):
                    values[name] = narrowed
    return values
