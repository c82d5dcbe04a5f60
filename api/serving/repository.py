"""Finds the models to serve, and divides memory between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from trivium.context import Context, inventory_of
from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model
from trivium.profiles.machine import memory_capacity
from trivium.reports import wording
from trivium.serving.limits import check_name, fit_name, name_of

_EVEN_SHARE = 0.1
"""So much of a device's memory is divided evenly, since a model with few weights still has tensors."""
_LEAST_BYTES = 2
"""A limit of 1 would mean all of the memory."""


def find_models(paths: Sequence[str], names: Sequence[str] = ()) -> dict[str, str]:
    """Each model's path by its name. `names` replace the usual ones, in order."""
    found = [each for path in paths for each in _models_at(path)]
    if names and len(names) != len(found):
        raise DataError(
            f"there are {wording.count(len(found), 'model')} and {wording.count(len(names), 'name')}. "
            "Give --name once for each model, in their order, or not at all."
        )
    models: dict[str, str] = {}
    for position, (usual, path) in enumerate(found):
        name = check_name(names[position] if names else usual)
        if name in models:
            raise DataError(
                f"{models[name]} and {path} would both be served as {name!r}. Give each its own --name."
            )
        models[name] = path
    return models


def divide_memory(context: Context, models: Mapping[str, Model]) -> dict[str, Context]:
    """A context for each model, with its share of what `context` may use of each device's memory.

    Raises `UnsupportedError` if the weights of several models do not fit this machine together.
    """
    if len(models) == 1:
        return dict.fromkeys(models, context)
    total, capacity = sum(model.weight_bytes for model in models.values()), memory_capacity()
    if total > capacity:
        raise UnsupportedError(
            f"the {len(models)} models have {wording.size(total)} of weights together, but this machine has "
            f"{wording.size(capacity)} of memory. Serve fewer here."
        )
    options, even, contexts = inventory_of(context).options, 1 / len(models), {}
    for name, model in models.items():
        share = _EVEN_SHARE * even + (1 - _EVEN_SHARE) * (model.weight_bytes / total if total else even)
        limit = options.memory_limit or 1.0
        own = share * limit if isinstance(limit, float) else max(_LEAST_BYTES, int(share * limit))
        contexts[name] = Context(dataclasses.replace(options, memory_limit=own))
    return contexts


def _models_at(path: str) -> list[tuple[str, str]]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        return [(name_of(path), path)]
    found = []
    for each in sorted(folder.iterdir()):
        if each.name.startswith("."):  # Such as the ._NAME.onnx that macOS leaves in archives.
            continue
        if each.suffix.lower() == ".onnx" and not each.is_dir():
            found.append((name_of(each), str(each)))
        elif (inner := each / "model.onnx").is_file():
            found.append((fit_name(each.name), str(inner)))
    if not found:
        raise DataError(f"the folder {path} has no model. Put NAME.onnx or NAME/model.onnx in it.")
    return found
