"""ONNX's node tests: loading them, comparing with their expected outputs, and counting the outcomes."""

import functools
import os
import pickle
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx.numpy_helper

from trivium.graph.errors import UnsupportedError


@dataclass(frozen=True)
class NodeCase:
    name: str
    model: bytes
    inputs: dict
    outputs: list
    rtol: float
    atol: float


@dataclass
class Outcomes:
    """Case names by outcome. Each dictionary holds the message."""

    passed: list = field(default_factory=list)
    refused: dict = field(default_factory=dict)
    mismatched: dict = field(default_factory=dict)
    crashed: dict = field(default_factory=dict)

    def __str__(self):
        return ", ".join(f"{len(cases)} {outcome}" for outcome, cases in vars(self).items())


@functools.cache
def node_cases():
    """Every case, by name. onnx takes some twenty seconds to make them, so they are kept between runs."""
    kept = Path(__file__).parent / "__pycache__" / f"node-cases-{onnx.__version__}-{np.__version__}.pickle"
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(_generate()))
        partial.replace(kept)
    return {fields[0]: NodeCase(*fields) for fields in pickle.loads(kept.read_bytes())}


def difference(case, outputs):
    """How outputs, in the model's order, differ from the expected ones; `None` if they do not."""
    if len(outputs) != len(case.outputs):
        return f"{len(outputs)} outputs, expected {len(case.outputs)}"
    for position, (actual, expected) in enumerate(zip(outputs, case.outputs, strict=True)):
        if problem := _difference(actual, expected, case.rtol, case.atol):
            return f"output {position}: {problem}"
    return None


def run_cases(run, cases=None):
    """Sort cases by what `run(case)` does. It returns the outputs in order or raises `UnsupportedError`."""
    outcomes = Outcomes()
    for case in node_cases().values() if cases is None else cases:
        if os.environ.get("TRIVIUM_LOG"):
            print(case.name, file=sys.stderr, flush=True)
        try:
            outputs = run(case)
        except UnsupportedError as error:
            outcomes.refused[case.name] = str(error)
        except Exception as error:
            outcomes.crashed[case.name] = f"{type(error).__name__}: {error}"
        else:
            if problem := difference(case, list(outputs)):
                outcomes.mismatched[case.name] = problem
            else:
                outcomes.passed.append(case.name)
    return outcomes


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    generated = []
    for case in cases:
        inputs, outputs = case.data_sets[0]
        names = [value.name for value in case.model.graph.input]
        feed = dict(zip(names, map(_plain, inputs), strict=False))
        generated.append(
            (case.name, case.model.SerializeToString(), feed, _plain(outputs), case.rtol, case.atol)
        )
    return generated


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)


def _difference(actual, expected, rtol, atol):
    """The comparison of onnx's own runner, with integers held to equality."""
    if expected is None or actual is None:
        return None if expected is actual else f"{actual!r}, expected {expected!r}"
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return f"not a sequence of {len(expected)}"
        problems = (_difference(*pair, rtol, atol) for pair in zip(actual, expected, strict=True))
        return next(filter(None, problems), None)
    actual = np.asarray(actual)
    if expected.dtype.kind in "OUS":
        actual, expected = actual.astype(str).astype(object), expected.astype(str).astype(object)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    if "float" in expected.dtype.name or expected.dtype.kind == "c":
        if expected.dtype.name == "bfloat16":
            rtol = max(rtol, 2**-6)
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            same = np.isclose(actual.astype(wide), expected.astype(wide), rtol, atol, equal_nan=True)
    else:
        same = actual == expected
    wrong = np.flatnonzero(~np.asarray(same))
    if not wrong.size:
        return None
    first = wrong[0]
    example = f"[{first}] is {actual.flat[first]}, expected {expected.flat[first]}"
    return f"{wrong.size} of {expected.size} differ; {example}"
