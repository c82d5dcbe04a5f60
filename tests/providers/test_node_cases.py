"""ONNX's node tests on the CPU engines."""

import dataclasses
import re

import numpy as np

from tests.node_cases import node_cases, run_cases
from tests.providers.running import REFERENCE, find
from trivium.graph.errors import UnsupportedError
from trivium.graph.extract import extract
from trivium.graph.load import load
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


def test_openvino_is_right_about_all_that_it_accepts():
    """Of the long expanded functions, those that end plain OpenVINO's process are included."""
    cases = [
        # Some cases ask for a relative error in results near 1e-8, which no engine meets.
        dataclasses.replace(case, atol=max(case.atol, 1e-6))
        for case in node_cases().values()
        if "expanded" not in case.name or re.search("groupedmatmul.*(empty|zero)", case.name)
    ]
    outcomes = run_cases(on_first_that_supports("openvino:cpu"), cases)
    assert (outcomes.mismatched, outcomes.crashed) == ({}, {})
    assert len(outcomes.passed) > 700, str(outcomes)
