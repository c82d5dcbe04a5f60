"""Small decoders, one for each way in which exporters write a key-value cache."""

import dataclasses

import numpy as np

from tests.graphs import expected, normal
from trivium.graph.builder import ModelBuilder
from trivium.graph.model import Operation, ValueType
from trivium.graph.onnx.export import to_proto
from trivium.tuner.verify.accuracy import error

KINDS = ("concat", "attention", "group_query")
VOCABULARY, HEADS, HEAD = 50, 2, 16
_FLOAT = np.dtype(np.float32)


def decoder(kind, layers=2, head=HEAD, heard=False, shared=False):
    """With `heard`, its logits also depend on an encoder's cache, which no output feeds.

    With `shared`, the mask's lengths are worked out once for all layers, as in real exports.
    """
    builder, width, seeds = ModelBuilder(opset=23), HEADS * head, iter(range(1000))
    ids = builder.input("input_ids", ["batch", "length"], np.int64)
    mask = builder.input("attention_mask", ["batch", "total"], np.int64) if kind == "group_query" else None

    def dense(x, columns=width, **names):
        return builder.add("MatMul", x, normal(width, columns, seed=next(seeds), scale=width**-0.5), **names)

    def split(x):
        return builder.add("Transpose", builder.add("Reshape", x, [0, 0, HEADS, head]), perm=[0, 2, 1, 3])

    def join(x):
        return builder.add("Reshape", builder.add("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width])

    def attend(query, keys, values):
        scores = builder.add("MatMul", query, builder.add("Transpose", keys, perm=[0, 1, 3, 2]))
        return builder.add("MatMul", builder.add("Softmax", scores), values)

    x, presents = builder.add("Gather", normal(VOCABULARY, width, seed=999), ids), []
    for layer in range(layers):
        slots, builder.prefix = [f"{layer}.{part}" for part in ("key", "value")], f"layer{layer}/"
        past = [builder.input(f"past_key_values.{s}", ["batch", HEADS, "past", head]) for s in slots]
        present, (query, key, value) = [f"present.{s}" for s in slots], (dense(x) for _ in range(3))
        mixed, types = builder.fresh("mixed"), [ValueType(_FLOAT, ("batch", HEADS, "total", head))] * 2
        types = [ValueType(_FLOAT, ("batch", "length", width)), *types]
        if kind == "concat":
            for old, new, name in zip(past, (key, value), present, strict=True):
                builder.add("Concat", old, split(new), axis=2, output=name)
            mixed = join(attend(split(query), *present))
        elif kind == "attention":
            heads = {"q_num_heads": HEADS, "kv_num_heads": HEADS, "is_causal": 1}
            operands = [query, key, value, "", *past]
            builder.append(
                Operation.make(f"{mixed}_op", "Attention", operands, [mixed, *present], **heads), types
            )
        else:
            if layer == 0 or not shared:
                count = builder.add("ReduceSum", mask, [1], keepdims=0)
                last = builder.add("Cast", builder.add("Sub", count, [1]), to=6)
                size = builder.add("Gather", builder.add("Shape", mask), np.array(1))
                total = builder.add("Cast", size, to=6)
            operands, heads = (
                [query, key, value, *past, last, total],
                {"num_heads": HEADS, "kv_num_heads": HEADS},
            )
            made = Operation.make(f"{mixed}_op", "GroupQueryAttention", operands, [mixed, *present], **heads)
            builder.append(dataclasses.replace(made, domain="com.microsoft"), types)
        x = builder.add("Tanh", builder.add("Add", x, dense(mixed)))
        presents += present
    builder.prefix = ""
    if heard:
        other = builder.input("past_key_values.0.encoder.key", ["batch", HEADS, 6, head])
        x = builder.add("Add", x, join(attend(split(x), other, other)))
    return to_proto(builder.build(dense(x, VOCABULARY, output="logits", name="head"), *presents))


def steps(model, lengths, batch=1, seed=0):
    """The inputs of steps that add so many positions each, without the state."""
    random, total = np.random.default_rng(seed), 0
    for length in lengths:
        total += length
        feed = {"input_ids": random.integers(0, VOCABULARY, (batch, length))}
        if any(each.name == "attention_mask" for each in model.graph.input):
            feed["attention_mask"] = np.ones((batch, total), np.int64)
        yield feed


def looped(model, feeds):
    """The reference's logits for each step, and the state after the last, with the cache fed back by hand."""
    batch, logits = len(feeds[0]["input_ids"]), []
    caches = [each for each in model.graph.input if each.name.startswith("past")]
    head = caches[0].type.tensor_type.shape.dim[3].dim_value
    state = {each.name: np.zeros((batch, HEADS, 0, head), np.float32) for each in caches}
    for feed in feeds:
        state |= {name: value for name, value in feed.items() if name in state}
        outputs = expected(model, feed | state)
        logits.append(outputs.pop("logits"))
        state |= {name.replace("present", "past_key_values"): value for name, value in outputs.items()}
    return logits, state


def assert_follows(stream, model, feeds, tolerance=1e-4):
    wanted, state = looped(model, feeds)
    for feed, logits in zip(feeds, wanted, strict=True):
        outputs = stream.run(feed)
        assert list(outputs) == ["logits"] and error(outputs["logits"], logits) <= tolerance
    assert stream.state().keys() == state.keys()
    assert max(error(array, state[name]) for name, array in stream.state().items()) <= tolerance
