"""A model as a callable class for Ray Data's `map_batches`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from trivium.cluster.allotment import Allotment
from trivium.cluster.options import Keywords, Options
from trivium.cluster.shipping import SharedModel, opened
from trivium.graph.errors import DataError

if TYPE_CHECKING:
    from trivium.context import ModelSource


class Predictor:
    """Adds a model's outputs to a batch of columns. Columns that are not its inputs pass through.

    A row holds one example, without the batch axis; or one whole request, if it has the inputs' own rank.
    Rows may differ in shape, and a batch may have any number of them, whatever batch size the model fixes.
    """

    def __init__(self, model: ModelSource | SharedModel, **options: Unpack[Keywords]) -> None:
        """`model` is opened on the worker: where that lacks the file, pass `trivium.cluster.share(model)`.

        `options` are those of `trivium.compile`. Threads match the CPUs that Ray gave the worker.
        """
        chosen = Options.read(options)
        context = Allotment.current().context(chosen.context)
        self.graph = chosen.compiled(context, opened(model, chosen.custom_operators))
        self._types = self.graph.inputs
        sizes = {type.shape[0] for type in self._types.values() if type.shape}
        self._fixed_rows = next((size for size in sizes if isinstance(size, int)), None)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        columns = {name: np.asarray(batch[name]) for name in batch}
        if missing := [name for name in self._types if name not in columns]:
            raise DataError(
                f"the dataset has no column {missing[0]!r}, which the model needs. It has {list(columns)}. "
                "Rename one with rename_columns."
            )
        count = len(next(iter(columns.values()), ()))
        rows = [{name: self._cell(name, columns[name][at]) for name in self._types} for at in range(count)]
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for at, row in enumerate(rows):
            alike[tuple(cell.shape for cell in row.values())].append(at)
        answers: dict[int, Mapping[str, Any]] = {}
        for positions in alike.values():
            answers.update(zip(positions, self._answer([rows[at] for at in positions]), strict=True))
        outputs = {name: _column([answers[at][name] for at in range(count)]) for name in self.graph.outputs}
        return {name: column for name, column in columns.items() if name not in self._types} | outputs

    def _cell(self, name: str, value: Any) -> np.ndarray:
        return np.asarray(value, object if self._types[name].dtype == object else None)

    def _answer(self, rows: Sequence[Mapping[str, np.ndarray]]) -> list[Mapping[str, Any]]:
        """For rows of equal shapes."""
        shapes = [(type.shape, rows[0][name].ndim) for name, type in self._types.items()]
        if all(shape is not None and len(shape) == rank for shape, rank in shapes):
            return [self.graph.run(row) for row in rows]
        size, answers = self._fixed_rows or len(rows), []
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            # A real row is sure to be valid padding, which zeros are not.
            padded = [*chunk, *[chunk[-1]] * (size - len(chunk))]
            outputs = self.graph.run({name: np.stack([row[name] for row in padded]) for name in self._types})
            split = {name: _rows(name, value, size) for name, value in outputs.items()}
            answers += [{name: values[at] for name, values in split.items()} for at in range(len(chunk))]
        return answers


def _rows(name: str, value: Any, count: int) -> Any:
    if (isinstance(value, list) or np.ndim(value) > 0) and len(value) == count:
        return value
    if count == 1:
        return [value]
    shape = (len(value),) if isinstance(value, list) else np.shape(value)
    raise DataError(
        f"output {name!r} has shape {shape} for a batch of {count} rows, so it is not one value a "
        "row. Use batch_size=1, or give each row a batch axis of its own."
    )


def _column(cells: Sequence[Any]) -> np.ndarray:
    if cells and all(isinstance(c, np.ndarray | np.generic) and c.shape == cells[0].shape for c in cells):
        return np.stack(cells)
    column = np.empty(len(cells), object)
    for at, cell in enumerate(cells):
        column[at] = cell
    return column
