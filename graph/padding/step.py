"""What is known of a tensor when one open size is padded, and how one operation passes that on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trivium.graph.padding.intervals import ANY, Interval
from trivium.graph.symbolic.expressions import Size, Symbol, depends_on
from trivium.graph.symbolic.node import Node
from trivium.graph.symbolic.sizes import Obstacle, Shape


class Spoilt(Exception):
    """Padding may change an operation's real results. The message continues "the operation …"."""


@dataclass(frozen=True)
class Track:
    """An axis that grows with the padding. It is `runs` equal runs, each with its real elements first."""

    runs: Size = 1
    padding: Interval = ANY
    """Bounds the elements that are padding on this axis, and real on every other."""
    first: Interval = ANY
    """Bounds the real elements at the start of a run."""


@dataclass(frozen=True)
class Facts:
    """The real elements of a padded tensor are those of the unpadded one. This says where they are."""

    tracks: Mapping[int, Track] = field(default_factory=dict)
    real: Interval = ANY
    positional: Obstacle | None = None
    """The operation that made its elements depend on their place along a track."""


Routes = Mapping[int, Sequence[int | None]]
"""By an operand's position, the result's axis that each of its axes becomes; `None` if it is mixed."""


@dataclass(eq=False)
class Step(Node):
    """One output of one operation."""

    symbol: Symbol
    facts: Callable[[str], Facts]
    output: int
    mixes: str | None = None
    """Set by a rule under which padding is harmless, yet real elements affect each other along a track."""

    @property
    def result(self) -> Shape:
        return self.shapes[self.operation.outputs[self.output]]

    def operand(self, position: int) -> Facts:
        return self.facts(self.operation.inputs[position])

    def varies(self, *sizes: Size) -> bool:
        return any(depends_on(size, self.symbol) for size in sizes)

    def numbered(self) -> Obstacle:
        return Obstacle.at(self.operation, "gives each place along that axis its own value")

    def aligned(self, position: int) -> list[int | None]:
        """The route of an operand that is broadcast to the result."""
        return list(range(len(self.result) - len(self.shape(position)), len(self.result)))

    def kept(self, position: int, *mixed: int) -> list[int | None]:
        """The route of an operand whose axes stay where they are."""
        return [None if axis in mixed else axis for axis in range(len(self.shape(position)))]

    def carry(
        self,
        routes: Routes,
        bounds: Callable[..., Interval] | None = None,
        *,
        cause: str = "combines the elements along that axis",
        settled: Sequence[tuple[int, int]] = (),
        resized: bool = False,
    ) -> Facts:
        """The result, if each track has a route or its (operand, axis) is `settled` by the rule.

        `bounds` maps those of the routed operands to the result's. Unless `resized`, sizes must not change.
        """
        arriving: dict[int, dict[int, Track]] = {}
        for position in self.given:
            for axis, track in self.operand(position).tracks.items():
                if (position, axis) in settled:
                    continue
                target = routes[position][axis] if position in routes else None
                if target is None or not (resized or self.result[target] == self.shape(position)[axis]):
                    raise Spoilt(cause)
                others = arriving.setdefault(target, {})
                if position in others or any(each.runs != track.runs for each in others.values()):
                    raise Spoilt("pairs elements whose places change differently with the padding")
                others[position] = track
        for position, route in routes.items():
            for size, target in zip(self.shape(position), route, strict=False):
                if target in arriving and position not in arriving[target] and size != 1:
                    raise Spoilt("pairs that axis with one that does not grow with it")

        def bounded(known: Mapping[int, Interval]) -> Interval:
            return bounds(*(known.get(at, self.operand(at).real) for at in routes)) if bounds else ANY

        tracks = {
            axis: Track(
                next(iter(sources.values())).runs,
                bounded({position: track.padding for position, track in sources.items()}),
                bounded({position: track.first for position, track in sources.items()}),
            )
            for axis, sources in arriving.items()
        }
        positional = next(filter(None, (self.operand(position).positional for position in self.given)), None)
        return Facts(tracks, bounded({}), positional)
