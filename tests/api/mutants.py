"""Damages models, plans and profiles, and runs them under a cap on time and memory.

`python -m tests.api.mutants SUBJECT:FIRST:LAST…` tries those seeds. It prints a line for each, and exits
with status 1 if any gave something other than success or a `TriviumError`.
"""

import copy
import faulthandler
import json
import os
import random
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
import psutil

import trivium
from tests.api.kinds import KINDS, X, decoder, plain
from tests.graph.onnx.test_mutations import MODELS, NUMBERS, mutate_bytes, mutate_fields
from tests.graphs import normal, parse
from tests.node_cases import node_cases
from trivium.compiled import scheduler_of

SECONDS = 30
"""For one mutant."""
BYTES = 2 << 30
"""Beyond what the process holds with its engines loaded."""

CHAIN = parse(
    "g (float[n, 4] x) => (y, b) { a = MatMul(x, w)  b = Gelu(a)  c = Add(a, b)  y = Softmax(c) }",
    w=normal(4, 4),
)
ODD = [
    None,
    True,
    0,
    1,
    -1,
    3,
    2**31,
    2**63 - 1,
    10**30,
    0.5,
    1e-300,
    1e308,
    "",
    "gpu",
    "\0",
    [],
    {},
    [[]],
    [0],
]
PLACES = [{}, {"prefer": "openvino:cpu"}, {"prefer": "wgpu", "emulate": True}]
HUGE = [
    plain("y = Neg(a)", inputs="float[100000, 100000] x"),
    plain("y = Neg(a)", inputs="float[30000, 30000] x"),
    plain("y = Neg(a)", inputs="float[4611686018427387904, 4, 0] x"),
    plain("y = Neg(a)", inputs="float[n, a, b, c, d, e, f, g] x"),
    plain("s = Cast <to = 8> (a)  y = Identity(t)", inputs="float[1] x, string[400000000] t"),
    plain("y = Expand(a, s)", s=np.array([10**6, 10**6, 2, 4])),
    plain("y = Expand(a, s)", s=np.array([2**62, 2**62, 2, 4])),
    plain("t = Tile(a, s)  y = ReduceSum(t)", s=np.array([20000, 20000])),
    plain("y = Pad(a, p)", p=np.array([0, 0, 2**40, 0])),
    plain("y = Resize(a, , s)", s=np.array([1e5, 1e5], np.float32)),
    plain("c = Cast <to = 7> (a)  m = ReduceMax <keepdims = 0> (c)  n = Add(m, k)  y = Range(m, n, one)",
          k=np.array(2**45), one=np.array(1)),
    plain("y = RandomNormal <shape = [1000000, 1000000]> ()"),
]  # fmt: skip


def places(document):
    """Each container in a JSON document, with one of its keys."""
    for key in list(document) if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places(document[key])


def mutate_json(text, generator):
    if generator.random() < 0.1:
        data = bytearray(text)
        data[generator.randrange(len(data))] = generator.randrange(256)
        return bytes(data)
    document = json.loads(text)
    for _ in range(generator.randint(1, 2)):
        found = list(places(document))
        container, key = generator.choice(found)
        alike = [each[k] for each, k in found if type(each[k]) is type(container[key])]
        odd = [value for value in ODD if type(value) is type(container[key])] or ODD
        match generator.randrange(7):
            case 0:
                del container[key]
            case 1 if isinstance(container, list):
                container.insert(generator.randrange(len(container)), copy.deepcopy(container[key]))
            case 2:
                container[key] = copy.deepcopy(generator.choice(ODD))
            case choice:
                container[key] = copy.deepcopy(generator.choice(alike if choice < 5 else odd))
    return json.dumps(document).encode()


def inputs_for(graph):
    """Inputs of the declared types, where those are small."""
    feed = {}
    for name, type in graph.inputs.items():
        shape = [size if isinstance(size, int) else 2 for size in type.shape or ()]
        if type.dtype is not None and type.nbytes < 1 << 20 and all(size < 1 << 20 for size in shape):
            feed[name] = np.full(shape, "1" if type.dtype == object else 1, type.dtype)
    return feed


def use(model, inputs=None, **options):
    graph = trivium.compile(model, **options)
    graph.explain()
    for feed in inputs or [inputs_for(graph)]:
        graph.run(feed)
    graph.explain(operations=True), graph.devices, graph.device_for_operations


def models(folder):
    originals = [*MODELS, decoder(width=4, words=4), *(model for model, _ in KINDS.values())]

    def attempt(seed):
        generator = random.Random(seed)
        mutate = mutate_bytes if generator.random() < 0.2 else mutate_fields
        use(mutate(generator.choice(originals), generator), budget=0, **generator.choice(PLACES))

    return attempt


def operators(folder):
    """Each of onnx's node tests, with one number changed."""
    cases = [case for case in node_cases().values() if "expanded" not in case.name and len(case.model) < 4000]

    def attempt(seed):
        generator = random.Random(seed)
        case = generator.choice(cases)
        model, inputs = onnx.load_from_string(case.model), dict(case.inputs)
        settings = [n for n, a in inputs.items() if getattr(a, "dtype", None) == np.int64 and 0 < a.size < 9]
        attributes = [a for a in model.graph.node[0].attribute if a.type in (a.INT, a.INTS)]
        sizes = [size for each in model.graph.input for size in each.type.tensor_type.shape.dim]
        target = generator.choice([*settings * 3, *attributes * 3, *sizes, None])
        number = generator.choice(NUMBERS)
        print(case.name, end=" ", flush=True)
        if isinstance(target, str):
            (values := inputs[target].copy()).flat[generator.randrange(inputs[target].size)] = number
            inputs[target] = values
        elif isinstance(target, onnx.AttributeProto) and target.ints:
            target.ints[generator.randrange(len(target.ints))] = number
        elif isinstance(target, onnx.AttributeProto):
            target.i = number
        elif target is not None:
            target.dim_value = number
        for name in settings:
            model.graph.initializer.append(onnx.numpy_helper.from_array(inputs[name], name))
        use(model, budget=0, **generator.choice(PLACES))

    return attempt


def plans(folder):
    pin = {"a_op": "openvino:cpu", "b_op": "npu", "c_op": "numpy", "y_op": "onnxruntime:cpu"}
    trivium.compile(CHAIN, emulate=True, pin=pin, samples={"x": X}, budget=0, threads=1).save_plan(
        folder / "plan.json"
    )
    return damaging(folder / "plan.json", "plan")


def profiles(folder):
    graph = trivium.compile(CHAIN, emulate=True, prefer="npu", samples={"x": X}, budget=0)
    (folder / "profile.json").write_text(scheduler_of(graph).report().tuning.profile)
    return damaging(folder / "profile.json", "profile")


def damaging(path, option):
    text = path.read_bytes()

    def attempt(seed):
        generator = random.Random(seed)
        path.write_bytes(mutate_json(text, generator))
        samples = generator.choice([None, {"x": X}])
        use(CHAIN, [{"x": X}, {"x": normal(3, 4)}], emulate=True, samples=samples, **{option: path})

    return attempt


def huge(folder):
    return lambda seed: use(HUGE[seed // len(PLACES)], **PLACES[seed % len(PLACES)])


def main(jobs, folder):
    warnings.simplefilter("ignore", RuntimeWarning)
    trivium.devices(emulate=True)
    watch_memory(psutil.Process().memory_info().rss + BYTES)
    subjects, escaped = {each.__name__: each for each in (models, operators, plans, profiles, huge)}, False
    for subject, first, last in (job.split(":") for job in jobs):
        attempt = subjects[subject](folder)
        for seed in range(int(first), int(last)):
            print(subject, seed, end=" ", flush=True)
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            try:
                attempt(seed)
                print("ran")
            except trivium.TriviumError as error:
                print("refused:", ascii(error)[:200])
            except Exception:
                print("escaped:", traceback.format_exc(-5))
                escaped = True
    return int(escaped)


def watch_memory(most):
    """Under a limit on address space, a greedy allocation would fail politely, and go unseen."""

    def watch():
        while psutil.Process().memory_info().rss < most:
            time.sleep(0.05)
        print("took too much memory", flush=True)
        faulthandler.dump_traceback()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1:], Path(folder)))
