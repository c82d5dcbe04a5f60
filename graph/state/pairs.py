"""Pairs the outputs of a step with the inputs that they feed in the next."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from trivium.graph.errors import DataError
from trivium.graph.model import Carried, Model

_RENAMINGS = (
    (r"present(_key_values)?", "past_key_values"),
    (r"present", "past"),
    (r"^(new|next|updated|out|output)[_.]", ""),
    (r"[_.](new|next|updated|out|output)$", ""),
    (r"^out(put)?(?=[_.])", r"in\1"),
    (r"(?<=[_.])out(put)?(?=[_.\d]|$)", r"in\1"),
    (r"^next(?=[_.])", "prev"),
    (r"_?[nN]$", ""),
    (r"(?<=^[hc])_?n$", "0"),
    (r"(?<=\d)o$", "i"),
)
"""From an output's name to its input's, as exporters write them."""


def find_carried(model: Model, carry: Mapping[str, str] | None = None) -> tuple[Carried, ...]:
    """The pairs that `carry` or the names give, and the `past…` inputs that no output feeds."""
    pairs = _by_names(model) if carry is None else _checked(model, carry)
    held = [name for name in model.inputs if is_past(name) and name not in pairs.values()]
    if carry is None and not pairs:
        raise DataError(
            f"no output is named like an input that it could feed. Say which do, as in "
            f"carry={{{model.outputs[-1]!r}: {(*model.inputs[-1:], 'state')[0]!r}}}. "
            f"The model has {list(model.inputs)} -> {list(model.outputs)}."
        )
    outputs = {target: source for source, target in pairs.items()}
    return tuple(Carried(name, outputs.get(name)) for name in model.inputs if name in outputs or name in held)


def is_past(name: str) -> bool:
    """Whether an input is named as exporters name a key-value cache."""
    return re.match(r"past_(key|value)", name) is not None


def without_copies(model: Model) -> Model:
    """The model with no `Identity` before a carried output. State that is only passed through is held."""
    carried, renamed = [], {}
    for each in model.carried:
        source = each.output
        while (copy := model.producers.get(source or "")) and (copy.domain, copy.op_type) == ("", "Identity"):
            source = copy.inputs[0]
        is_shared = source in model.outputs or source in renamed.values()
        if source == each.input or (source in model.producers and not is_shared):
            renamed[each.output] = None if source == each.input else source
        carried.append(Carried(each.input, renamed.get(each.output, each.output)))
    outputs = (renamed.get(name, name) for name in model.outputs)
    return replace(model, carried=tuple(carried), outputs=tuple(name for name in outputs if name))


def _by_names(model: Model) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for output in dict.fromkeys(model.outputs):
        names = (re.sub(pattern, other, output, count=1) for pattern, other in _RENAMINGS)
        for name in names:
            is_free = name != output and name in model.inputs and name not in pairs.values()
            if is_free and _can_feed(model, output, name):
                pairs[output] = name
                break
    return pairs


def _checked(model: Model, carry: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(carry, Mapping) or not all(isinstance(n, str) for pair in carry.items() for n in pair):
        raise DataError(f"carry is {carry!r}; expected a mapping such as {{'state_out': 'state_in'}}.")
    for output, name in carry.items():
        if output not in model.outputs or name not in model.inputs:
            is_reversed = output in model.inputs and name in model.outputs
            raise DataError(
                f"carry has {output!r}: {name!r}, but it maps outputs to inputs, and the model has "
                f"{list(model.inputs)} -> {list(model.outputs)}.{' Swap the two.' * is_reversed}"
            )
        if not _can_feed(model, output, name):
            raise DataError(
                f"output {output!r} is {model.types[output]}, which cannot feed input {name!r}, "
                f"{model.types[name]}. Leave it out of carry."
            )
    for name, count in Counter(carry.values()).items():
        if count > 1:
            raise DataError(f"carry feeds input {name!r} from {count} outputs. Keep one.")
    return dict(carry)


def _can_feed(model: Model, output: str, name: str) -> bool:
    given, wanted = model.types[output], model.types[name]
    if wanted.container is not None or given.container is not None:
        return False
    if given.dtype is not None and given.dtype != wanted.dtype:
        return False
    if given.shape is None or wanted.shape is None:
        return True
    return len(given.shape) == len(wanted.shape) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(given.shape, wanted.shape, strict=True)
    )
