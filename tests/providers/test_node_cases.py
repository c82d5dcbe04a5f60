"""ONNX's node tests on the CPU engines."""

import dataclasses
import os
import re

import numpy as np

from tests.node_cases import node_cases, run_cases
from tests.providers.running import REFERENCE, find
from trivium.graph.errors import UnsupportedError
from trivium.graph.onnx.load import load
from trivium.graph.passes.extract import extract
from trivium.providers.interface import Effort, Settings


def on_first_that_supports(*identifiers):
    engines = [find(identifier) for identifier in identifiers]

    def run(case):
        model = load(case.model)
        refused = [provider.support(device, model) for device, provider in engines]
        pieces = []
        for operation in model.operations:
            engine = next(
                (x for x, names in zip(engines, refused, strict=True) if operation.name not in names), None
            )
            if engine is None:
                raise UnsupportedError(refused[-1][operation.name])
            if not pieces or pieces[-1][0] is not engine:
                pieces.append((engine, []))
            pieces[-1][1].append(operation)
        values = {**model.constants, **case.inputs}
        for (device, provider), operations in pieces:
            piece = extract(model, operations)
            if piece.outputs:
                inputs = [values[name] for name in piece.inputs]
                inputs = [np.asarray(x, order="C") if isinstance(x, np.ndarray) else x for x in inputs]
                outputs = provider.compile(device, piece, Settings(threads=1), Effort()).run(inputs)
                values.update(zip(piece.outputs, outputs, strict=True))
        return [values[name] for name in model.outputs]

    return run


def test_onnxruntime_and_numpy_carry_96_percent():
    outcomes = run_cases(on_first_that_supports(REFERENCE, "numpy:cpu"))
    assert len(outcomes.passed) >= 0.96 * len(node_cases()), str(outcomes)
    assert all(message.startswith("DataError") for message in outcomes.crashed.values()), outcomes.crashed


# Where plain OpenVINO is wrong, or ends the process.
OPENVINO_FAULTS = (
    "window|past.*causal$|ceil_mode_is_True|bitshift|dft|dynamicquantize|peepholes|nonmax|negative_pads"
    "|empty_set|exclude_outside|antialias|not_(larger|smaller)|mode_max|crd_mode|tile|top_k|unique"
    "|groupedmatmul.*(empty|zero)"
)


def test_openvino_is_right_about_what_it_accepts():
    """A sample of the cases. After upgrading OpenVINO, run them all with TRIVIUM_TEST_ALL_CASES=1."""
    step = 1 if os.environ.get("TRIVIUM_TEST_ALL_CASES") else 12
    cases = [
        # Some cases ask for a relative error in results near 1e-8, which no engine meets.
        dataclasses.replace(case, atol=max(case.atol, 1e-6))
        for index, case in enumerate(node_cases().values())
        if ("expanded" not in case.name or "groupedmatmul" in case.name)
        and (index % step == 0 or re.search(OPENVINO_FAULTS, case.name))
    ]
    outcomes = run_cases(on_first_that_supports("openvino:cpu"), cases)
    assert (outcomes.mismatched, outcomes.crashed) == ({}, {})
    assert len(outcomes.passed) > 600 / step, str(outcomes)
