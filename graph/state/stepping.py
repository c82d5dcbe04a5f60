"""What a stream asks of a model, and the model that its steps run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trivium.graph.errors import DataError
from trivium.graph.model import Carried, Model
from trivium.graph.state.last_position import by_position, with_last_position
from trivium.graph.state.pairs import find_carried, without_copies


@dataclass(frozen=True)
class Stepping:
    carried: tuple[Carried, ...]
    shortened: tuple[str, ...] = ()
    """The outputs of which only the last position is wanted."""

    @classmethod
    def of(cls, model: Model, carry: Mapping[str, str] | None, last_position: bool) -> Stepping:
        if last_position not in (True, False):
            raise DataError(f"last_position is {last_position!r}; expected True or False.")
        carried = find_carried(model, carry)
        return cls(carried, by_position(model, carried) if last_position else ())

    def results(self, model: Model) -> list[str]:
        """The outputs that are for the caller."""
        carried = {each.output for each in self.carried}
        return [name for name in model.outputs if name not in carried]

    def applied(self, model: Model) -> tuple[Model, dict[str, str]]:
        """The model without the work that a stream spares, and the new name of each output that has one."""
        model = without_copies(replace(model, carried=self.carried))
        return with_last_position(model, self.shortened) if self.shortened else (model, {})
