"""Finds the models to serve, and divides memory between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model
from trivium.profiles.machine import memory_capacity
from trivium.reports import wording
from trivium.serving.limits import check_name, fit_name, name_of

_EVEN_SHARE = 0.1
"""So much of a device's memory is divided evenly, since a model with few weights still has tensors."""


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


def memory_shares(models: Mapping[str, Model]) -> dict[str, float]:
    """The share of each device's memory that each model may use. If all weights fit a device, each does.

    Raises `UnsupportedError` if the weights of several models do not fit this machine together.
    """
    total, capacity = sum(model.weight_bytes for model in models.values()), memory_capacity()
    if len(models) > 1 and total > capacity:
        raise UnsupportedError(
            f"the {len(models)} models have {wording.size(total)} of weights together, but this machine has "
            f"{wording.size(capacity)} of memory. Serve fewer here."
        )
    even = 1 / len(models)
    return {
        name: _EVEN_SHARE * even + (1 - _EVEN_SHARE) * (model.weight_bytes / total if total else even)
        for name, model in models.items()
    }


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
