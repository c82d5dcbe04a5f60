"""`GroupQueryAttention`: a decoder's attention, with its rotary embedding and its key-value cache."""

from __future__ import annotations

import numpy as np

from trivium.providers.wgpu.ir.caches import Past
from trivium.providers.wgpu.ir.indices import Index, as_index
from trivium.providers.wgpu.ir.node import Refusal, Value, where
from trivium.providers.wgpu.ir.tensor import Indices, Tensor, cast, compute, elementwise
from trivium.providers.wgpu.operators.attention import attend, join_heads, rotate, split_heads
from trivium.providers.wgpu.operators.call import Call, as_int32, integer, is_float, replace
from trivium.providers.wgpu.operators.movement import narrow


def group_query_attention(
    call: Call,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if smooth_softmax == 1 or (past_key and not is_float(past_key)):
        raise Refusal("a smooth softmax, or a quantised cache, is not implemented")
    if key and value and key.size:
        queries = split_heads(query, num_heads)
        keys, values = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        queries = narrow(heads, 1, 0, num_heads)
        keys, values = (narrow(heads, 1, num_heads + each * kv_num_heads, kv_num_heads) for each in (0, 1))
    batch, _, fresh, _ = queries.shape
    total, cached = integer(total_length, "total_sequence_length"), past_key.shape[2] if past_key else 0
    if keys.shape[2] != fresh or total < fresh:
        raise Refusal("its keys must be as many as its queries, and no more than the total length")
    # A first prompt starts at 0, and may be padded at its end. Any other step ends at its last position.
    first_prompt, length = total == fresh, max(total, cached)
    least, most = (0, fresh - 1) if first_prompt else (fresh - 1, min(total, cached + fresh) - 1)
    wrong = elementwise(lambda last: (as_int32(last) < least) | (as_int32(last) > most), last_positions)
    call.reject(
        wrong, "seqlens_k must be the place of each sequence's last token", (last_positions, least, most)
    )

    def last(item: Index) -> Value:
        return as_int32(last_positions[(item, *[0] * (last_positions.rank - 1))])

    def place(item: Index, step: Index) -> Value:
        """Of a new token in its sequence."""
        return step.value() if first_prompt else last(item) + (step + 1 - fresh).value()

    if do_rotary:
        if not cos or not sin or cos.shape[0] < total:
            raise Refusal("its rotary tables are missing, or shorter than the sequence")
        table = (cos, sin, lambda i: (as_index(place(i[0], i[2]), cos.shape[0]),))
        queries, keys = (rotate(x, *table, 2 * cos.shape[1], rotary_interleaved) for x in (queries, keys))

    def extend(past: Tensor | None, new: Tensor) -> Tensor:
        def write(i: Indices) -> tuple[Indices, Value]:
            # A step that is rejected still writes, so it is sent to a place that holds no earlier token.
            is_valid = (last(i[0]) >= least) & (last(i[0]) <= most)
            target = where(is_valid, place(i[0], i[2]), length - 1)
            return replace(i, 2, i[2] if first_prompt else as_index(target, length)), new[i]

        def element(i: Indices) -> Value:
            step = i[2].value() - place(i[0], i[2] * 0)
            written = where(step < fresh, new[replace(i, 2, as_index(step, fresh))], 0)
            return written if first_prompt or not past else where(step < 0, past[i], written)

        if isinstance(past, Past):
            return past.written(length, (new.shape, write))
        return compute(replace(new.shape, 2, length), element)

    def penalty(i: Indices) -> Value:
        own, column = place(i[0], i[2]), i[3].value()
        allowed = (column <= own) & (column <= last(i[0]))
        if local_window_size > 0:
            # A padding token keeps its sequence's last token, so that it too has something to attend to.
            allowed &= (column > own - local_window_size) | column.equals(last(i[0]))
        return where(allowed, 0, -np.inf)

    keys, values = extend(past_key, keys), extend(past_value, values)
    stages = attend(
        queries, keys, values, compute((batch, 1, fresh, length), penalty), scale or None, softcap
    )
    return cast(join_heads(stages.output), query.dtype), keys, values
