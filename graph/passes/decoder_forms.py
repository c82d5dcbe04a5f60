"""Equivalent forms, in standard operators, of those that onnxruntime adds for decoders."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from trivium.graph.passes.forms import Draft, Rule, require

_UNDERSTOOD = frozenset(
    {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved"}
)


def _group_query_attention(draft: Draft) -> list[str]:
    """The cache is written by a product with rows of ones and zeros, which an NPU can do too."""
    add, get, shape = draft.add, draft.attributes.get, list(draft.type.shape or ())
    require(draft.opset >= 13 and draft.type.dtype == np.float32 and draft.attributes.keys() <= _UNDERSTOOD)
    require(draft.optional(3) and not any(draft.inputs[9:]) and not any(draft.operation.outputs[3:]))
    require(
        len(shape) == 3
        and isinstance(shape[2], int)
        and draft.model.types[draft.inputs[3]].dtype == np.float32
    )
    heads, shared, is_packed = (
        draft.attributes["num_heads"],
        draft.attributes["kv_num_heads"],
        not draft.optional(1),
    )
    width = int(shape[2] or 0) // (heads + 2 * shared * is_packed)

    def split(value: str, count: int) -> str:
        return add("Transpose", add("Reshape", value, [0, 0, count, width]), perm=[0, 2, 1, 3])

    def size(value: str, axis: int) -> str:
        return add("Gather", add("Shape", value), draft.integers(np.array(axis)))

    def counting(count: str) -> str:
        return add("Range", draft.integers(np.array(0)), count, draft.integers(np.array(1)))

    if is_packed:
        every, ends = (
            split(draft.inputs[0], heads + 2 * shared),
            (0, heads, heads + shared, heads + 2 * shared),
        )
        queries, keys, values = (draft.slice(every, 1, *ends[at : at + 2]) for at in range(3))
    else:
        queries, keys, values = map(split, draft.inputs[:3], (heads, shared, shared))
    fresh, cached = size(draft.inputs[0], 1), size(draft.inputs[3], 2)
    total = add("Reshape", add("Cast", draft.inputs[6], to=TensorProto.INT64), [])
    length, last = (
        add("Max", total, cached),
        add("Reshape", add("Cast", draft.inputs[5], to=TensorProto.INT64), [-1, 1]),
    )
    # A first prompt starts at 0, and may be padded at its end. Any other step ends at its last position.
    later = add("Sub", add("Add", last, [1]), fresh)
    start = add("Where", add("Greater", total, fresh), later, draft.integers(np.array(0)))
    places, columns = add("Add", start, counting(fresh)), counting(length)
    if get("do_rotary"):
        queries, keys = (_rotated(draft, each, places, width) for each in (queries, keys))

    # Each of these has the axes of a cache, with 1 for those that it does not depend on.
    cache_places = add("Reshape", columns, [1, 1, -1, 1])
    chosen = add("Cast", add("Equal", cache_places, add("Unsqueeze", places, [1, 2])), to=TensorProto.FLOAT)
    is_past = add("Less", cache_places, add("Unsqueeze", start, [2, 3]))

    given, room = draft.model.constants.get(draft.inputs[6]), draft.model.types[draft.inputs[3]]
    has_room = given is not None and room.is_static and given.item() <= room.sizes[2]

    def extended(past: str, new: str) -> str:
        written = add("MatMul", chosen, new)
        if has_room:  # An NPU takes no empty tensor, which `beyond` would be.
            return add("Where", is_past, past, written)
        beyond = add("Slice", written, add("Reshape", cached, [1]), add("Reshape", length, [1]), [2])
        return add("Where", is_past, add("Concat", past, beyond, axis=2), written)

    keys, values = map(extended, draft.inputs[3:5], (keys, values))

    grouped = add("Reshape", queries, [0, shared, heads // shared, -1, width])
    scores = add("MatMul", grouped, add("Unsqueeze", add("Transpose", keys, perm=[0, 1, 3, 2]), [2]))
    scores = add("Mul", scores, draft.number(get("scale") or width**-0.5))
    if get("softcap", 0) > 0:
        cap = draft.number(draft.attributes["softcap"])
        scores = add("Mul", add("Tanh", add("Div", scores, cap)), cap)
    own, final = add("Unsqueeze", places, [1, 2, 4]), add("Unsqueeze", last, [1, 2, 4])
    allowed = add("LessOrEqual", columns, add("Min", own, final))
    if (window := get("local_window_size", -1)) > 0:
        # A padding token keeps its sequence's last token, so that it too has something to attend to.
        allowed = add(
            "And", allowed, add("GreaterOrEqual", columns, add("Min", add("Sub", own, [window - 1]), final))
        )
    weights = add("Softmax", add("Where", allowed, scores, draft.number(-np.inf)), axis=-1)
    mixed = add("Transpose", add("MatMul", weights, add("Unsqueeze", values, [2])), perm=[0, 3, 1, 2, 4])
    return [add("Reshape", mixed, [0, 0, heads * width]), keys, values]


def _rotated(draft: Draft, x: str, places: str, width: int) -> str:
    add, table = draft.add, list(draft.model.types[draft.inputs[7]].shape or ())
    require(len(table) == 2 and isinstance(table[1], int))
    half, is_interleaved = int(table[1] or 0), draft.attributes.get("rotary_interleaved")
    cos, sin = (add("Unsqueeze", add("Gather", each, places), [1]) for each in draft.inputs[7:9])
    spans = ((0, 2 * half, 2), (1, 2 * half, 2)) if is_interleaved else ((0, half), (half, 2 * half))
    first, second = (draft.slice(x, 3, *span) for span in spans)
    parts = [
        add("Sub", add("Mul", first, cos), add("Mul", second, sin)),
        add("Add", add("Mul", second, cos), add("Mul", first, sin)),
    ]
    if is_interleaved:
        parts = [add("Reshape", _interleaved(draft, *parts), [0, 0, 0, 2 * half])]
    return add("Concat", *parts, *([draft.slice(x, 3, 2 * half, width)] if 2 * half < width else []), axis=3)


def _interleaved(draft: Draft, first: str, second: str) -> str:
    return draft.add("Concat", *(draft.add("Unsqueeze", each, [-1]) for each in (first, second)), axis=-1)


def _gather_block_quantized(draft: Draft) -> str:
    """Rows of an embedding table, with the usual zero point."""
    add, get, table = draft.add, draft.attributes.get, draft.type
    indices, scales = (draft.model.types[name] for name in draft.inputs[1:3])
    bits, block = get("bits", 4), get("block_size", 128)
    require(draft.opset >= 13 and table.dtype == np.uint8 and table.is_static and draft.rank == 2)
    require(
        bits in (4, 8) and not draft.optional(3) and scales.dtype == np.float32 and indices.shape is not None
    )
    width, kept = table.sizes[1] * 8 // bits, [0] * len(indices.shape or ())
    require(get("gather_axis", 0) == 0 and get("quantize_axis", 1) in (1, -1) and width % block == 0)

    def number(value: float) -> np.ndarray:
        return np.array(value, np.float32)

    codes = add("Cast", add("Gather", *draft.inputs[:2]), to=TensorProto.FLOAT)
    if bits == 4:
        high = add("Floor", add("Mul", codes, number(1 / 16)))
        codes = _interleaved(draft, add("Sub", codes, add("Mul", high, number(16))), high)
    steps = add("Sub", add("Reshape", codes, [*kept, width // block, block]), number(2 ** (bits - 1)))
    own = add("Unsqueeze", add("Gather", draft.inputs[2], draft.inputs[1]), [-1])
    return add("Reshape", add("Mul", steps, own), [*kept, width])


RULES: Mapping[tuple[str, str], Mapping[str, Rule]] = {
    ("com.microsoft", "GroupQueryAttention"): {"arithmetic": _group_query_attention},
    ("com.microsoft", "GatherBlockQuantized"): {"arithmetic": _gather_block_quantized},
}
