"""An explanation as text. Long lists are summarised unless all is asked for; no reason is cut short."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from trivium.reports import wording
from trivium.reports.explanation import Explanation
from trivium.reports.reasons import CutRow, OperationRow
from trivium.reports.wording import EMULATED, count, duration, printable, size, table

_Item = TypeVar("_Item")

_SMALL_MODEL = 40
"""Up to this many operations are listed one by one."""
_MOST_ROWS = 12
_MOST_NAMES = 3
_MOST_REFUSALS = 4
_PARTICULARS = re.compile(r"(?<!\w)'[^']*'|\w*\[[^]]*]|\b\d[\d.]*( [mu]?s\b)?")
"""The names, types and numbers by which reasons of one kind differ."""


def render(explanation: Explanation, *, operations: bool = False, only: Collection[str] = ()) -> str:
    """With `operations`, nothing is summarised. `only` picks sections by their titles."""
    report = _Report(explanation, everything=operations)
    sections = {
        "Plan": report.summary(),
        "Devices": report.devices(),
        "Out of use now": [f"{explanation.label(d)}: {why}" for d, why in explanation.avoided.items()],
        "Notes": [line for note in explanation.notes for line in note.splitlines()],
        "Race": report.race(),
        "Speed against accuracy": report.trade(),
        "Subgraphs": report.subgraphs(),
        "Transfers": report.transfers(),
        "Cuts": report.cuts(),
        "Operations": report.operations(),
        "Rewritten to avoid a cut": report.rewritten(),
        "Folded away at compile time": report.folded(),
    }
    blocks = [
        "\n".join([title, *(f"  {printable(line)}" for line in lines)])
        for title, section in sections.items()
        if (title in only or not only) and (lines := list(section))
    ]
    if report.shortened:
        blocks.append("To list everything: graph.explain(operations=True), or trivium explain --operations.")
    return "\n\n".join(blocks)


def headline(explanation: Explanation) -> str:
    """What runs where, in one line."""
    used = [explanation.label(device.id) for device in explanation.devices if device.operations]
    if not used:
        return "nothing is left to run: every output is a constant or an input"
    operations, subgraphs = len(explanation.operations), len(explanation.subgraphs)
    return f"{count(operations, 'operation')} in {count(subgraphs, 'subgraph')} on {', '.join(used)}"


def accuracy(explanation: Explanation) -> str:
    if explanation.by_goal:
        return explanation.verification
    found = "" if explanation.error is None else f"error {wording.error(explanation.error)}, "
    return f"{explanation.verification} ({found}tolerance {explanation.tolerance:g})"


class _Report:
    def __init__(self, explanation: Explanation, *, everything: bool) -> None:
        self._explanation, self._label = explanation, explanation.label
        self._everything = everything or len(explanation.operations) + len(explanation.folded) <= _SMALL_MODEL
        self.shortened = False

    def summary(self) -> Iterator[str]:
        explanation = self._explanation
        times = []
        if explanation.is_calibrated:
            times.append(
                f"predicted {duration(explanation.predicted)}{' before steps overlap' * explanation.overlap}"
            )
        if explanation.measured is not None:
            times.append(f"measured {duration(explanation.measured)}")
        time = ", ".join(times) or "not measured"
        yield headline(explanation)
        yield f"origin    {explanation.origin}"
        yield f"accuracy  {accuracy(explanation)}"
        yield f"time      {time}{' (emulated)' * explanation.emulated}"
        shapes = self._names([f"{n} {wording.shape(sizes)}" for n, sizes in explanation.shapes.items()], 6)
        if explanation.any_shapes is True:
            yield "inputs    any shapes" + f"; the times are for {shapes}" * bool(shapes and times)
        elif shapes:
            yield f"inputs    {shapes}"

    def devices(self) -> Iterator[str]:
        devices = self._explanation.devices
        header = "device", "kind", "arithmetic", "operations", "name"
        rows = [
            (self._label(d.id), d.kind, wording.share(d.share), f"{d.operations:,}", d.name) for d in devices
        ]
        yield from table(header, rows, header[2:4])
        if any(device.emulated for device in devices):
            yield EMULATED

    def race(self) -> list[str]:
        header = "candidate", "predicted", "measured", "spread", "error", "outcome"
        rows = [
            (
                entry.label + " (emulated)" * (entry.emulated and "emulated" not in entry.label),
                duration(entry.predicted),
                duration(entry.measured),
                wording.spread(entry.spread),
                wording.error(entry.error),
                entry.outcome,
            )
            for entry in self._explanation.race
        ]
        return table(header, rows, header[1:-1])

    def trade(self) -> list[str]:
        """The plans that an accuracy goal judged, the fastest first, against the fastest exact one."""
        timed = sorted((x for x in self._explanation.race if x.measured), key=lambda x: x.measured or 0.0)
        exact = next((each for each in timed if not each.score and not each.outcome.startswith("rej")), None)
        if exact is None or not any(each.score for each in timed):
            return []
        header = "", "plan", "speed-up", "accuracy"
        rows = [
            (
                "chosen"
                if each.outcome == "won"
                else "missed"
                if each.score and not each.score.is_met
                else "",
                each.label,
                f"{(exact.measured or 0.0) / (each.measured or 1.0):.2f}×",
                str(each.score) if each.score else "exact",
            )
            for each in timed
            if each.score or each is exact or each.outcome == "won"
        ]
        return table(header, rows, header[2:3])

    def subgraphs(self) -> Iterator[str]:
        subgraphs = self._explanation.subgraphs
        slowest = self._some(sorted(enumerate(subgraphs), key=lambda each: -each[1].predicted), _MOST_ROWS)
        header = "#", "device", "operations", "predicted", "measured", "settings", "from .. to"
        rows = [
            (
                str(index),
                self._label(each.device),
                f"{each.operations:,}",
                duration(each.predicted if self._explanation.is_timed(each.device) else None),
                duration(each.measured),
                " ".join(map("=".join, each.settings.items())),
                each.first if each.operations == 1 else f"{each.first} .. {each.last}",
            )
            for index, each in sorted(slowest, key=lambda each: each[0])
        ]
        yield from table(header, rows, ("#", *header[2:5]))
        if rest := len(subgraphs) - len(slowest):
            yield f"and {count(rest, 'quicker subgraph')}"

    def transfers(self) -> Iterator[str]:
        transfers = self._explanation.transfers
        largest = self._some(sorted(enumerate(transfers), key=lambda each: -each[1].nbytes), _MOST_ROWS)
        header = "from", "to", "size", "predicted", "measured", "tensor"
        rows = [
            (
                self._label(each.source),
                self._label(each.target),
                size(each.nbytes),
                duration(each.predicted if each.predicted and self._explanation.is_calibrated else None),
                duration(each.measured),
                each.tensor,
            )
            for _, each in sorted(largest, key=lambda each: each[0])
        ]
        yield from table(header, rows, header[2:5])
        if rest := len(transfers) - len(largest):
            yield f"and {count(rest, 'smaller transfer')}: {size(sum(t.nbytes for t in transfers))} in all"

    def cuts(self) -> Iterator[str]:
        cuts = self._explanation.cuts
        if self._everything or len(cuts) <= _MOST_ROWS:
            for cut in cuts:
                yield from self._cut(cut)
            return
        self.shortened = True
        groups: dict[str, list[CutRow]] = defaultdict(list)
        for cut in cuts:
            groups[_kind_of(cut.cause, notable=cut.notable)].append(cut)
        commonest = self._some(sorted(groups.items(), key=lambda each: -len(each[1])), _MOST_ROWS)
        for _, group in commonest:
            names = self._names(list(dict.fromkeys(cut.operation for cut in group)))
            yield f"{count(len(group), 'cut')}, {size(sum(cut.nbytes for cut in group))}, at {names}"
            yield f"    {_example([cut.cause for cut in group])}"
        if rest := len(cuts) - sum(len(group) for _, group in commonest):
            yield f"and {count(rest, 'cut')} with other causes"

    def operations(self) -> Iterator[str]:
        groups: dict[tuple[str, str], list[OperationRow]] = defaultdict(list)
        for row in self._explanation.operations:
            groups[row.device, row.reason].append(row)
        shown = self._some(list(groups.items()), _MOST_ROWS)
        for (device, reason), rows in shown:
            yield f"{count(len(rows), 'operation')} on {self._label(device)}: {reason}"
            yield from (f"    {line}" for line in (self._each if self._everything else self._together)(rows))
        if rest := len(self._explanation.operations) - sum(len(rows) for _, rows in shown):
            yield f"and {count(rest, 'operation')} with other reasons"
        if any(self._changes(row) for row in self._explanation.operations):
            yield "A signed time is the predicted change if that one operation moved to that device."

    def rewritten(self) -> Iterator[str]:
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for row in self._explanation.rewritten:
            groups[row.type, row.form].append(row.name)
        for (type, form), names in groups.items():
            yield f"{len(names):,} {type}, in the form {form!r}: {self._names(names)}"

    def folded(self) -> Iterator[str]:
        if rows := self._explanation.folded:
            yield f"{count(len(rows), 'operation')}, constant or unused: {self._types(r.type for r in rows)}"
            names = [row.name for row in rows]
            yield from names if self._everything else [self._names(names)]

    def _cut(self, cut: CutRow) -> Iterator[str]:
        subgraphs = self._explanation.subgraphs
        source, target = (f"#{i} {self._label(subgraphs[i].device)}" for i in (cut.source, cut.target))
        passed = f"{size(cut.nbytes)} {'copied' if cut.copied else 'shared'}" if cut.tensors else "no data"
        yield f"{source} -> {target}, {passed}"
        yield f"    at {cut.operation}: {cut.cause}"

    def _each(self, rows: Sequence[OperationRow]) -> Iterator[str]:
        for row in rows:
            moves = "".join(f"; {self._label(d)} {wording.change(c)}" for d, c in self._changes(row).items())
            time = f": {duration(row.predicted)}" * self._explanation.is_timed(row.device)
            yield f"{row.name} ({row.type}){time}{moves}"
            yield from (f"    not {self._label(device)}: {why}" for device, why in row.refusals.items())

    def _changes(self, row: OperationRow) -> dict[str, float]:
        """Those of its alternatives whose cost is known from timings."""
        is_timed = self._explanation.is_timed
        return {d: change for d, change in row.alternatives.items() if is_timed(d) and is_timed(row.device)}

    def _together(self, rows: Sequence[OperationRow]) -> Iterator[str]:
        self.shortened = True
        yield f"{self._types(row.type for row in rows)}: {self._names([row.name for row in rows])}"
        changes: dict[str, list[float]] = defaultdict(list)
        refused: dict[str, list[OperationRow]] = defaultdict(list)
        for row in rows:
            for device, seconds in row.alternatives.items():
                changes[device].append(seconds)
            for device in row.refusals:
                refused[device].append(row)
        for device, seconds in changes.items():
            extent = " to ".join(dict.fromkeys(map(wording.change, (min(seconds), max(seconds)))))
            known = self._explanation.is_timed(device) and self._explanation.is_timed(rows[0].device)
            yield f"{self._label(device)} could take {len(seconds):,}" + f": {extent} each" * known
        for device, its_rows in refused.items():
            yield from self._refusals(device, its_rows)

    def _refusals(self, device: str, rows: Sequence[OperationRow]) -> Iterator[str]:
        kinds: dict[str, list[OperationRow]] = defaultdict(list)
        for row in rows:
            kinds[_kind_of(row.refusals[device], notable=device in row.failed)].append(row)
        # A device that failed matters more than any number of operations that it declined.
        failures = {kind for kind, group in kinds.items() if device in group[0].failed}
        ranked = sorted(kinds, key=lambda kind: (kind not in failures, -len(kinds[kind])))
        room = _MOST_REFUSALS + min(_MOST_ROWS, len(failures))
        for group in (kinds[kind] for kind in ranked[:room]):
            names, reasons = [row.name for row in group], [row.refusals[device] for row in group]
            yield f"{self._label(device)} refuses {self._names(names, 1)}: {_example(reasons)}"
        if rest := ranked[room:]:
            number = sum(len(kinds[kind]) for kind in rest)
            yield f"{self._label(device)} refuses {number:,} more, for {count(len(rest), 'other reason')}"

    def _types(self, types: Iterable[str]) -> str:
        tally = Counter(types).most_common()
        shown = self._some(tally, 6)
        rest = sum(number for _, number in tally[len(shown) :])
        return ", ".join([*(f"{n:,} {type}" for type, n in shown), *[count(rest, "other")] * bool(rest)])

    def _names(self, names: Sequence[str], most: int = _MOST_NAMES) -> str:
        shown = self._some(names, most)
        return ", ".join(shown) + (
            f" and {len(names) - len(shown):,} more" if len(shown) < len(names) else ""
        )

    def _some(self, items: Sequence[_Item], most: int) -> Sequence[_Item]:
        if self._everything or len(items) <= most:
            return items
        self.shortened = True
        return items[:most]


def _kind_of(reason: str, *, notable: bool) -> str:
    """What alike reasons have in common. They come from providers as prose, so this goes by their look."""
    return reason if notable else _PARTICULARS.sub("", reason)


def _example(reasons: Sequence[str]) -> str:
    return reasons[0] + "; the others are alike" * (len(set(reasons)) > 1)
