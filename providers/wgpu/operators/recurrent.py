"""`RNN`, `GRU` and `LSTM`: one matmul for all inputs, then a kernel in which a workgroup walks a sequence."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trivium.providers.wgpu.ir import layers
from trivium.providers.wgpu.ir.indices import Index
from trivium.providers.wgpu.ir.node import FLOAT32, Refusal, Value, apply, constant, where
from trivium.providers.wgpu.ir.tensor import (
    Constant,
    Tensor,
    cast,
    compute,
    concatenate,
    full,
    procedure,
    reshape,
    transpose,
)
from trivium.providers.wgpu.operators.arithmetic import ACTIVATIONS
from trivium.providers.wgpu.operators.call import Call, as_int32, choose, real
from trivium.providers.wgpu.operators.movement import narrow
from trivium.providers.wgpu.operators.products import biased
from trivium.providers.wgpu.shader import MOST_ITERATIONS, Shader

_MOST_LANES = 256
_MOST_UNITS = 2048
"""Each lane's share of the hidden units is unrolled, so more would make the shader very long."""
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}

_Units = list[Value]
"""A value for each hidden unit that one lane owns."""


@dataclass(frozen=True)
class _Step:
    """What a cell sees of one time step, for the units of one lane."""

    inputs: list[_Units]
    """By gate: the input's projection, with its bias."""
    states: list[_Units]
    extras: list[_Units]
    """An LSTM's three peepholes, or the recurrent bias of a GRU's candidate."""
    multiply: Callable[[_Units, Sequence[int]], list[_Units]]
    """A hidden vector times the recurrent weights of some gates."""
    activations: Sequence[Callable[[Value], Value]]
    clip: Callable[[Value], Value]
    variant: bool
    """A GRU's `linear_before_reset`, or an LSTM's `input_forget`."""

    def gate(self, activation: int, *terms: _Units) -> _Units:
        return [
            self.activations[activation](self.clip(functools.reduce(operator.add, parts)))
            for parts in zip(*terms, strict=True)
        ]


def _times(a: _Units, b: _Units) -> _Units:
    return [x * y for x, y in zip(a, b, strict=True)]


def _rnn_cell(step: _Step) -> list[_Units]:
    return [step.gate(0, step.inputs[0], step.multiply(step.states[0], [0])[0])]


def _gru_cell(step: _Step) -> list[_Units]:
    hidden = step.states[0]
    sums = step.multiply(hidden, range(3 if step.variant else 2))
    update, reset = (step.gate(0, step.inputs[gate], sums[gate]) for gate in (0, 1))
    if step.variant:
        recalled = [r * (total + bias) for r, total, bias in zip(reset, sums[2], step.extras[0], strict=True)]
        candidate = step.gate(1, step.inputs[2], recalled)
    else:
        candidate = step.gate(1, step.inputs[2], step.multiply(_times(reset, hidden), [2])[0], step.extras[0])
    return [[(1 - z) * new + z * old for z, new, old in zip(update, candidate, hidden, strict=True)]]


def _lstm_cell(step: _Step) -> list[_Units]:
    hidden, cell = step.states
    sums = step.multiply(hidden, range(4))

    def gate(number: int, seen: _Units) -> _Units:
        peephole = [_times(step.extras[number], seen)] if step.extras else []
        return step.gate(0, step.inputs[number], sums[number], *peephole)

    admit, candidate = gate(0, cell), step.gate(1, step.inputs[3], sums[3])
    keep = [1 - each for each in admit] if step.variant else gate(2, cell)
    cell = [a + b for a, b in zip(_times(keep, cell), _times(admit, candidate), strict=True)]
    return [_times(gate(1, cell), [step.activations[2](each) for each in cell]), cell]


_CELLS = {"RNN": _rnn_cell, "GRU": _gru_cell, "LSTM": _lstm_cell}


def recurrent(
    call: Call,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Tensor]:
    def time_first(tensor: Tensor) -> Tensor:
        return transpose(tensor, (1, 0, 2)) if layout else tensor

    backwards = choose(
        {"forward": [False], "reverse": [True], "bidirectional": [False, True]}, direction, "direction"
    )
    sequence, (_, width, units) = real(time_first(x)), recurrence.shape
    if not x.size or not 0 < units <= _MOST_UNITS:
        raise Refusal(f"it needs an input that is not empty, and at most {_MOST_UNITS} hidden units")
    defaults, batch = _DEFAULT_ACTIVATIONS[call.op_type], sequence.shape[1]
    functions = _activations(activations or defaults * 2, activation_alpha, activation_beta)
    initial = [
        real(time_first(given)) if given else full((len(backwards), batch, units), 0, FLOAT32)
        for given in ([initial_hidden, initial_cell] if call.op_type == "LSTM" else [initial_hidden])
    ]
    bias = real(bias) if bias else full((len(backwards), 2 * width), 0, FLOAT32)
    # A GRU's reset gate may scale the last part of the recurrent bias, so that part stays separate.
    merged = 2 * units if call.op_type == "GRU" else width
    outputs, finals = [], []
    for side, backward in enumerate(backwards):
        offsets = compute(
            [width], lambda i, s=side: bias[s, i[0]] + where(i[0] < merged, bias[s, i[0] + width], 0)
        )
        projected = biased(layers.matmul(sequence, real(_transposed(weights, side))), offsets)
        extras = narrow(bias, 1, width + merged, units) if call.op_type == "GRU" else peepholes
        settings = functools.partial(
            _Step,
            activations=functions[side * len(defaults) :],
            clip=lambda value: value if clip is None else apply("clip", value, -clip, clip),
            variant=bool(linear_before_reset or input_forget),
        )
        walk = _Walk(
            _transposed(recurrence, side),
            extras and narrow(extras, 0, side, 1),
            lengths,
            backward,
            _CELLS[call.op_type],
            settings,
        )
        output, final = walk.over(projected, concatenate([narrow(each, 0, side, 1) for each in initial], 0))
        outputs.append(reshape(output, (output.shape[0], 1, batch, units)))
        finals.append(final)
    everything = _joined(outputs, 1)
    states = [
        time_first(_joined([narrow(final, 0, at, 1) for final in finals], 0)) for at in range(len(initial))
    ]
    return [
        cast(each, x.dtype)
        for each in (transpose(everything, (2, 0, 1, 3)) if layout else everything, *states)
    ]


def _joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else concatenate(tensors, axis)


def _transposed(weights: Tensor, side: int) -> Tensor:
    """One direction's matrix with the units last, so that neighbouring lanes read neighbouring weights."""
    if isinstance(weights, Constant):
        return Constant(weights.array[side].T)
    return compute(weights.shape[:0:-1], lambda i: weights[side, i[1], i[0]])


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Any]:
    """Each activation takes the next alpha and the next beta, if it has such a parameter."""
    by_name = {name.lower(): entry for name, entry in ACTIVATIONS.items()}
    supplies, functions = {"alpha": iter(alphas), "beta": iter(betas)}, []
    for name in names:
        formula, defaults = choose(by_name, name.lower(), "activation")
        given = {key: next(supplies.get(key, iter(())), default) for key, default in defaults.items()}
        functions.append(functools.partial(formula, **given))
    return functions


@dataclass(frozen=True)
class _Walk:
    """One direction of a recurrent layer."""

    recurrence: Tensor
    extras: Tensor | None
    lengths: Tensor | None
    backward: bool
    cell: Callable[[_Step], list[_Units]]
    step: Callable[..., _Step]

    @property
    def units(self) -> int:
        return self.recurrence.shape[0]

    @property
    def unrolled(self) -> int:
        return next(count for count in range(8, 0, -1) if self.units % count == 0)

    def over(self, projected: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Every step's output, and the last states. A long sequence takes several kernels."""
        length, batch = projected.shape[:2]
        most = MOST_ITERATIONS // (2 * self.units // self.unrolled + 4)
        starts, pieces = [0] if 0 < length <= most else range(0, length, most), {}
        for start in reversed(starts) if self.backward else starts:
            reads = [each for each in (projected, states, self.recurrence, self.extras, self.lengths) if each]
            shapes = [((min(most, length - start), batch, self.units), FLOAT32), (states.shape, FLOAT32)]
            body = functools.partial(self._write, projected, states, start)
            pieces[start], states = procedure("recurrence", reads, shapes, body)
        if lengths := self.lengths:
            states = compute(states.shape, lambda i: where(lengths[i[1]] > 0, states[i], 0))
        return _joined([pieces[start] for start in starts], 0), states

    def _write(
        self, projected: Tensor, initial: Tensor, start: int, shader: Shader, outputs: Sequence[Tensor]
    ) -> None:
        units, count, lanes = self.units, outputs[0].shape[0], min(self.units, _MOST_LANES)
        (item,), lane = shader.workgroups([projected.shape[1]], lanes)
        owned = [lane + first for first in range(0, units, lanes)]
        tile = shader.workgroup_array("f32", len(owned) * lanes).name
        states = [
            [shader.variable(initial[at, item, unit]) for unit in owned] for at in range(initial.shape[0])
        ]
        extras = []
        if self.extras:
            for first in range(0, self.extras.shape[1], units):
                extras.append([self.extras[0, first + unit].cast(FLOAT32) for unit in owned])
        with shader.loop(count) as number:
            at = count - 1 - number if self.backward else number
            step = self.step(
                inputs=[
                    [projected[start + at, item, first + unit] for unit in owned]
                    for first in range(0, projected.shape[2], units)
                ],
                states=[[each.get() for each in state] for state in states],
                extras=extras,
                multiply=functools.partial(self._multiply, shader, tile, owned),
            )
            live = (
                (start + at).value() < as_int32(self.lengths[item]) if self.lengths else constant(True, bool)
            )
            updated = self.cell(step)
            for state, old, new in zip(states, step.states, updated, strict=True):
                for variable, before, after in zip(state, old, new, strict=True):
                    variable.set(where(live, after, before))
            for unit, value in zip(owned, updated[0], strict=True):
                with shader.when(unit.within(units)):
                    shader.store(outputs[0], (at, item, unit), where(live, value, 0))
        for kind, state in enumerate(states):
            for unit, variable in zip(owned, state, strict=True):
                with shader.when(unit.within(units)):
                    shader.store(outputs[1], (kind, item, unit), variable.get())

    def _multiply(
        self, shader: Shader, tile: str, owned: Sequence[Index], vector: _Units, gates: Sequence[int]
    ) -> list[_Units]:
        for unit, value in zip(owned, vector, strict=True):
            shader.line(f"{tile}[{shader.text(unit)}] = {shader.text(value)};")
        shader.line("workgroupBarrier();")
        sums = [[shader.variable(constant(0, FLOAT32)) for _ in owned] for _ in gates]
        with shader.loop(self.units // self.unrolled) as block:
            for row in (block * self.unrolled + offset for offset in range(self.unrolled)):
                factor = shader.let(f"{tile}[{shader.text(row)}]", FLOAT32)
                for gate, totals in zip(gates, sums, strict=True):
                    for unit, total in zip(owned, totals, strict=True):
                        total.set(
                            total.get()
                            + factor * self.recurrence[row, gate * self.units + unit].cast(FLOAT32)
                        )
        shader.line("workgroupBarrier();")
        return [[total.get() for total in totals] for totals in sums]
