"""One small model of each kind that users bring. Each has some plain arithmetic that any device takes."""

import numpy as np
import onnx
from onnx import helper

from tests.graph.building import CONTROL_FLOW, FUNCTIONS
from tests.graph.building import parse as parse_unnamed
from tests.graphs import normal, parse

X = normal(2, 4)
KINDS = {}
"""A model and its inputs, by name."""


def add(name, model, **inputs):
    KINDS[name] = model, inputs or {"x": X}


def plain(body, outputs="y", opset=21, inputs="float[2, 4] x", **constants):
    """`a` is computed from `x`, and the body goes on from there."""
    return parse_unnamed(f"g ({inputs}) => ({outputs}) {{ a = Tanh(x) {body} }}", opset, **constants)


def reversed_nodes(model):
    model.graph.node.reverse()
    return model


add(
    "opset 7",
    plain(
        """b = Clip <min = -0.5, max = 0.5> (a)  c = Unsqueeze <axes = [0]> (b)
        d = Slice <starts = [1], ends = [4], axes = [2]> (c)  y = Softmax(d)""",
        opset=7,
    ),
)
add("local functions", parse_unnamed(FUNCTIONS), x=normal(2))
add(
    "com.microsoft",
    plain(
        """b = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (a, w)  c = com.microsoft.BiasGelu(b, v)
        d = com.microsoft.Inverse(w)  y = MatMul(c, d)""",
        w=normal(4, 4),
        v=normal(4),
    ),
)
add(
    "quantised pairs",
    plain(
        """q = QuantizeLinear(a, s, z)  d = DequantizeLinear(q, s, z)  f = DequantizeLinear(w, s)
        y = MatMul(d, f)""",
        s=np.array(0.02, np.float32),
        z=np.array(128, np.uint8),
        w=normal(4, 4, scale=20).astype(np.int8),
    ),
)
add(
    "dynamic quantisation",
    plain(
        """q, s, z = DynamicQuantizeLinear(a)  m = MatMulInteger(q, w, z)
        f = Cast <to = 1> (m)  y = Mul(f, s)""",
        w=normal(4, 4, scale=20).astype(np.int8),
    ),
)
add(
    "float16",
    plain("y = MatMul(a, w)", inputs="float16[2, 4] x", w=normal(4, 4).astype(np.float16)),
    x=X.astype(np.float16),
)
add("If in a Loop", parse_unnamed(CONTROL_FLOW), x=normal(2), c=np.array(False), n=np.array(3))
add(
    "Scan",
    plain(
        """last, rows = Scan <num_scan_inputs = 1, body = b (float[4] s, float[4] r) => (t, u) {
            m = Mul(r, captured)  t = Add(s, m)  u = Neg(t) }> (v, a)
        captured = ReduceMax <keepdims = 0> (a)  y = Sigmoid(rows)""",
        "y, last",
        v=normal(4),
    ),
)
add(
    "sequences",
    plain("s = SplitToSequence(a)  t = SequenceInsert(s, x)  c = ConcatFromSequence <axis = 0> (t)", "c, t"),
)
add("optionals", plain("o = Optional(a)  b = OptionalGetElement(o)  y = Add(a, b)", "y, o"))
add(
    "strings",
    plain(
        "f = Cast <to = 1> (s)  y = Mul(a, f)  t = StringConcat(s, s)",
        "y, t",
        inputs="float[2, 4] x, string[4] s",
    ),
    x=X,
    s=np.array(["1", "2.5", "-3", "4e1"], object),
)
add(
    "unsorted nodes",
    reversed_nodes(plain("b = Erf(a)  c = Det(w)  d = Mul(b, c)  y = Add(a, d)", w=X[:, :2])),
)
add(
    "initialisers as inputs and outputs",
    plain("y = Add(a, w)", "y, w, v", inputs="float[2, 4] x, float[4] w", w=normal(4), v=np.arange(3)),
)
add("an input as an output", plain("y = Identity(x)", "x, a, y"))
add("an unused input", plain("", "a", inputs="float[2, 4] x, int64[n] spare"), x=X, spare=np.arange(3))
add(
    "empty tensors",
    plain(
        "n = Neg(e)  y = Concat <axis = 0> (a, n)  z = MatMul(n, w)  s = ReduceSum(n)",
        "y, z, s",
        inputs="float[2, 4] x, float[0, 4] e",
        w=normal(4, 4),
    ),
    x=X,
    e=normal(0, 4),
)
add("scalars", plain("y = Mul(a, k)", inputs="float x, float k"), x=X[0, 0, ...], k=X[0, 1, ...])
KINDS["no inputs"] = parse("g () => (y) { y = MatMul(w, w) }", w=normal(4, 4)), {}

AWKWARD_NAMES = [
    'a "quoted" \\ name',
    "line\nbreak\ttab\0nul\x1b[31m",
    "[bold]*?[/x] {0} %s",
    "</script><b>",
    "../../up/../a:b",
    "層\u202e🙂\u2028",
    "*/ fn main() {} //",
    " ",
    "x" * 5000,
]


def awkwardly_named():
    """A chain whose operations and values have names that trouble JSON, markup, globs, paths or shaders."""
    values = [*AWKWARD_NAMES, "y"]
    nodes = [
        helper.make_node(("Tanh", "Neg", "Erf")[index % 3], [name], [values[index + 1]], name)
        for index, name in enumerate(AWKWARD_NAMES)
    ]
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in values]
    graph = helper.make_graph(nodes, "g", ends[:1], ends[3::3])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def decoder(width=16, heads=2, words=50):
    """One attention layer with a key-value cache, whose mask is as long as the past and the new together."""
    size = width // heads
    cache = f"float[batch, {heads}, past, {size}]"
    weights = {
        name: normal(width, width, seed=seed, scale=0.5) for seed, name in enumerate(("wq", "wk", "wv"))
    }
    projections = "".join(
        f"{p}0 = MatMul(h, w{p})  {p}1 = Reshape({p}0, split)  {p} = Transpose <perm = [0, 2, 1, 3]> ({p}1) "
        for p in "qkv"
    )
    return parse(
        f"""g (int64[batch, length] ids, int64[batch, total] mask, {cache} past_keys, {cache} past_values)
            => (logits, keys, values) {{
        before = Shape <start = 2, end = 3> (past_keys)  new = Shape <start = 1> (ids)
        after = Add(before, new)  start = Squeeze(before)  stop = Squeeze(after)
        places = Range(start, stop, one)
        word = Gather(table, ids)  place = Gather(positions, places)  h = Add(word, place)
        {projections}
        keys = Concat <axis = 2> (past_keys, k)  values = Concat <axis = 2> (past_values, v)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys)  raw = MatMul(q, turned)
        every = Range(zero, stop, one)  column = Unsqueeze(places, last)  causal = LessOrEqual(every, column)
        kept = Cast <to = 9> (mask)  wide = Unsqueeze(kept, middle)  seen = And(causal, wide)
        scores = Where(seen, raw, low)  odds = Softmax(scores)  mixed = MatMul(odds, values)
        back = Transpose <perm = [0, 2, 1, 3]> (mixed)  joined = Reshape(back, join)
        state = Add(h, joined)  logits = MatMul(state, head) }}""",
        **weights,
        table=normal(words, width, seed=3),
        positions=normal(256, width, seed=4),
        head=normal(width, words, seed=5),
        split=[0, 0, heads, size],
        join=[0, 0, width],
        zero=0,
        one=1,
        last=[1],
        middle=[1, 2],
        low=np.float32(-1e9),
    )


def generate(run, prompt, count):
    """The decoder's greedy continuation."""
    keys = values = np.zeros((1, 2, 0, 8), np.float32)
    tokens, new = list(prompt), prompt
    for _ in range(count):
        mask = np.ones((1, len(tokens)), np.int64)
        feed = {"ids": np.array([new]), "mask": mask, "past_keys": keys, "past_values": values}
        logits, keys, values = run(None, feed)
        new = [int(logits[0, -1].argmax())]
        tokens += new
    return tokens
