"""GRU and LSTM, over a sequence or for one step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from trivium.webnn.call import Call, Lower, Recorder, T
from trivium.webnn.descriptors import MAX_SIZE, Descriptor
from trivium.webnn.emitter import Emitter, Value

Activation = Literal["relu", "sigmoid", "tanh"]
Direction = Literal["forward", "backward", "both"]

_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}
_GRU_LAYOUTS = ("zrn", "rzn")
_LSTM_LAYOUTS = ("iofg", "ifgo")
"""ONNX's order of gates comes first in each."""


class Recurrent(Recorder[T]):
    def gru(
        self,
        input: T,
        weight: T,
        recurrent_weight: T,
        steps: int,
        hidden_size: int,
        *,
        bias: T | None = None,
        recurrent_bias: T | None = None,
        initial_hidden_state: T | None = None,
        reset_after: bool = True,
        return_sequence: bool = False,
        direction: Direction = "forward",
        layout: Literal["zrn", "rzn"] = "zrn",
        activations: Sequence[Activation] = ("sigmoid", "tanh"),
        label: str = "",
    ) -> list[T]:
        """Run a gated recurrent unit over `input`, which is `[steps, batch, features]`.

        The other operands are those of `gru_cell` with a first axis for the directions. Returns the last
        hidden state and, with `return_sequence`, every step's as `[steps, directions, batch, hidden_size]`.
        """
        call = Call(
            self,
            "gru",
            label,
            input=input,
            weight=weight,
            recurrent_weight=recurrent_weight,
            bias=bias,
            recurrent_bias=recurrent_bias,
            initial_hidden_state=initial_hidden_state,
        )
        leading = _check_sequence(call, input, steps, direction)
        state, options = _check_gates(call, input, leading, hidden_size, layout, _GRU_LAYOUTS, activations)
        call.shapes(initial_hidden_state=state.shape)
        outputs = [state, *([_every_step(state, input)] if return_sequence else [])]
        return call.results(outputs, _gru, direction=direction, reset_after=bool(reset_after), **options)

    def gru_cell(
        self,
        input: T,
        weight: T,
        recurrent_weight: T,
        hidden_state: T,
        hidden_size: int,
        *,
        bias: T | None = None,
        recurrent_bias: T | None = None,
        reset_after: bool = True,
        layout: Literal["zrn", "rzn"] = "zrn",
        activations: Sequence[Activation] = ("sigmoid", "tanh"),
        label: str = "",
    ) -> T:
        """One GRU step: the next hidden state, `[batch, hidden_size]`, from `input`, `[batch, features]`.

        Weights and biases have `3 * hidden_size` rows: the update (z), reset (r) and new (n) gates in the
        order of `layout`. `activations` are for z and r, then for n. With `reset_after`, r scales the
        recurrent product rather than the state that enters it.
        """
        call = Call(
            self,
            "gru_cell",
            label,
            input=input,
            weight=weight,
            recurrent_weight=recurrent_weight,
            bias=bias,
            recurrent_bias=recurrent_bias,
            hidden_state=hidden_state,
        )
        state, options = _check_gates(call, input, (), hidden_size, layout, _GRU_LAYOUTS, activations)
        call.shapes(hidden_state=state.shape)
        return call.results([state], _one_step, sequence=_gru, reset_after=bool(reset_after), **options)[0]

    def lstm(
        self,
        input: T,
        weight: T,
        recurrent_weight: T,
        steps: int,
        hidden_size: int,
        *,
        bias: T | None = None,
        recurrent_bias: T | None = None,
        peephole_weight: T | None = None,
        initial_hidden_state: T | None = None,
        initial_cell_state: T | None = None,
        return_sequence: bool = False,
        direction: Direction = "forward",
        layout: Literal["iofg", "ifgo"] = "iofg",
        activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
        label: str = "",
    ) -> list[T]:
        """Run a long short-term memory over `input`, which is `[steps, batch, features]`.

        The other operands are those of `lstm_cell` with a first axis for the directions. Returns the last
        hidden state, the last cell state and, with `return_sequence`, every step's hidden state as
        `[steps, directions, batch, hidden_size]`.
        """
        call = Call(
            self,
            "lstm",
            label,
            input=input,
            weight=weight,
            recurrent_weight=recurrent_weight,
            bias=bias,
            recurrent_bias=recurrent_bias,
            initial_hidden_state=initial_hidden_state,
            initial_cell_state=initial_cell_state,
            peephole_weight=peephole_weight,
        )
        leading = _check_sequence(call, input, steps, direction)
        state, options = _check_gates(call, input, leading, hidden_size, layout, _LSTM_LAYOUTS, activations)
        peepholes = (*leading, 3 * state.shape[-1])
        call.shapes(
            initial_hidden_state=state.shape, initial_cell_state=state.shape, peephole_weight=peepholes
        )
        outputs = [state, state, *([_every_step(state, input)] if return_sequence else [])]
        return call.results(outputs, _lstm, direction=direction, **options)

    def lstm_cell(
        self,
        input: T,
        weight: T,
        recurrent_weight: T,
        hidden_state: T,
        cell_state: T,
        hidden_size: int,
        *,
        bias: T | None = None,
        recurrent_bias: T | None = None,
        peephole_weight: T | None = None,
        layout: Literal["iofg", "ifgo"] = "iofg",
        activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
        label: str = "",
    ) -> list[T]:
        """One LSTM step: the next hidden and cell states, `[batch, hidden_size]`.

        Weights and biases have `4 * hidden_size` rows: the input (i), output (o), forget (f) and cell (g)
        gates in the order of `layout`. `peephole_weight` is for i, o and f, which all see the incoming cell
        state. `activations` are for those three gates, for g, and for the cell state on its way out.
        """
        call = Call(
            self,
            "lstm_cell",
            label,
            input=input,
            weight=weight,
            recurrent_weight=recurrent_weight,
            bias=bias,
            recurrent_bias=recurrent_bias,
            hidden_state=hidden_state,
            cell_state=cell_state,
            peephole_weight=peephole_weight,
        )
        state, options = _check_gates(call, input, (), hidden_size, layout, _LSTM_LAYOUTS, activations)
        call.shapes(hidden_state=state.shape, cell_state=state.shape, peephole_weight=[3 * state.shape[-1]])
        return call.results([state, state], _one_step, sequence=_lstm, **options)


def _check_sequence(call: Call[T], input: T, steps: int, direction: str) -> tuple[int]:
    if call.integer("steps", steps, low=1) != input.shape[0]:
        call.fail(f"steps is {steps}, but input {list(input.shape)} has {input.shape[0]}")
    return (2 if call.choice("direction", direction, _DIRECTIONS) == "both" else 1,)


def _check_gates(
    call: Call[T],
    input: T,
    leading: tuple[int, ...],
    hidden_size: int,
    layout: str,
    layouts: Sequence[str],
    activations: Sequence[str],
) -> tuple[Descriptor, dict[str, Any]]:
    """Returns what a state is like, and the options of the lowering."""
    gates = len(call.choice("layout", layout, layouts))
    size = call.integer("hidden_size", hidden_size, 1, MAX_SIZE // (2 * gates))
    batch, features = input.shape[-2:]
    rows = (*leading, gates * size)
    call.shapes(weight=(*rows, features), recurrent_weight=(*rows, size), bias=rows, recurrent_bias=rows)
    functions = [
        call.choice("an activation", name, ("relu", "sigmoid", "tanh")).capitalize()
        for name in call.sequence("activations", activations, gates - 1)
    ]
    order = [layout.index(gate) for gate in layouts[0]]
    return Descriptor((*leading, batch, size), input.data_type), {"order": order, "functions": functions}


def _every_step(state: Descriptor, input: Any) -> Descriptor:
    return Descriptor((input.shape[0], *state.shape), state.data_type)


def _one_step(emit: Emitter, *operands: Value | None, sequence: Lower, **options: Any) -> list[Value]:
    lifted = (operand and emit.reshape(operand, (1, *operand.shape)) for operand in operands)
    results: Any = sequence(emit, *lifted, direction="forward", **options)
    return [emit.reshape(state, state.shape[1:]) for state in results[:-1]]


def _in_onnx_order(emit: Emitter, value: Value, order: list[int]) -> Value:
    if order == sorted(order):
        return value
    return emit.take(value, np.arange(value.shape[1]).reshape(len(order), -1)[order].ravel(), axis=1)


def _native(
    emit: Emitter,
    op_type: str,
    x: Value,
    weights: Sequence[Value],
    biases: Sequence[Value | None],
    states: Sequence[Value | None],
    direction: str,
    order: list[int],
    functions: list[str],
    **attributes: int,
) -> list[Value]:
    """The last states, and then the hidden state of every step."""
    directions, rows, size = weights[1].shape
    bias = None
    if any(biases):
        filled = [each or emit.constant(np.zeros((directions, rows), x.dtype)) for each in biases]
        bias = emit.concat([_in_onnx_order(emit, each, order) for each in filled], axis=1)
    state = (directions, x.shape[1], size)
    every_step, *last = emit.several(
        op_type,
        [x, *(_in_onnx_order(emit, each, order) for each in weights), bias, None, *states],
        [((x.shape[0], *state), x.dtype), *[(state, x.dtype)] * len(states)],
        {"hidden_size": size, "direction": _DIRECTIONS[direction], "activations": functions * directions}
        | attributes,
    )
    return [*last, every_step]


def _gru(
    emit: Emitter,
    x: Value,
    weight: Value,
    recurrent: Value,
    *rest: Value | None,
    reset_after: bool,
    **options: Any,
) -> list[Value]:
    return _native(
        emit,
        "GRU",
        x,
        (weight, recurrent),
        rest[:2],
        rest[2:],
        linear_before_reset=int(reset_after),
        **options,
    )


def _lstm(
    emit: Emitter, x: Value, weight: Value, recurrent: Value, *rest: Value | None, **options: Any
) -> list[Value]:
    biases, states, peepholes = rest[:2], rest[2:4], rest[4]
    if peepholes is None:
        return _native(emit, "LSTM", x, (weight, recurrent), biases, states, **options)
    # WebNN's output gate sees the incoming cell state and ONNX's the new one, so the steps are written out.
    direction = options.pop("direction")
    backwards = {"forward": [False], "backward": [True], "both": [False, True]}[direction]
    wide = emit.cast(x, np.float32)
    passes = []
    for index, backward in enumerate(backwards):
        parts: list[Any] = [
            each
            and emit.cast(
                emit.reshape(emit.slice(each, {0: range(index, index + 1)}), each.shape[1:]), np.float32
            )
            for each in (weight, recurrent, peepholes, *biases, *states)
        ]
        passes.append(_peephole_pass(emit, wide, *parts, backward=backward, **options))
    hidden, cell, every_step = zip(*passes, strict=True)
    joined = (emit.concat(hidden, 0), emit.concat(cell, 0), emit.concat(every_step, 1))
    return [emit.cast(value, x.dtype) for value in joined]


def _peephole_pass(
    emit: Emitter,
    x: Value,
    weight: Value,
    recurrent: Value,
    peepholes: Value,
    *rest: Value | None,
    backward: bool,
    order: list[int],
    functions: list[str],
) -> tuple[Value, Value, Value]:
    (steps, batch, _), (rows, size) = x.shape, recurrent.shape
    gate_function, cell_function, output_function = functions
    zeros = emit.constant(np.zeros((batch, size), np.float32))
    hidden, cell = rest[2] or zeros, rest[3] or zeros
    driven = emit.node("MatMul", x, emit.transpose(weight, (1, 0)), shape=(steps, batch, rows))
    for bias in filter(None, rest[:2]):
        driven = emit.node("Add", driven, bias)
    recurrent = emit.transpose(recurrent, (1, 0))
    peeps = [emit.slice(peepholes, {0: range(gate * size, (gate + 1) * size)}) for gate in range(3)]
    history = []
    for step in reversed(range(steps)) if backward else range(steps):
        current = emit.reshape(emit.slice(driven, {0: range(step, step + 1)}), (batch, rows))
        sums = emit.node("Add", current, emit.node("MatMul", hidden, recurrent, shape=(batch, rows)))
        *gates, fresh = (emit.slice(sums, {1: range(gate * size, (gate + 1) * size)}) for gate in order)
        admit, output, forget = (
            emit.node(gate_function, emit.node("Add", gate, emit.node("Mul", cell, peep)))
            for gate, peep in zip(gates, peeps, strict=True)
        )
        fresh = emit.node("Mul", admit, emit.node(cell_function, fresh))
        cell = emit.node("Add", emit.node("Mul", forget, cell), fresh)
        hidden = emit.node("Mul", output, emit.node(output_function, cell))
        history.append(hidden)
    every_step = emit.reshape(emit.concat(history[::-1] if backward else history, 0), (steps, 1, batch, size))
    return emit.reshape(hidden, (1, batch, size)), emit.reshape(cell, (1, batch, size)), every_step
