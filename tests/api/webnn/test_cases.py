"""The web-platform-tests' cases, through the public interface."""

import pytest

import trivium
from tests.api.webnn.cases import read_cases, run_conformance, validation_fault

CONTRADICTED = {
    "l2Pool2d float32 4D tensor options.outputSizes ignores options.roundingType=floor": (
        "section l2Pool2d takes the square root, which the case leaves out at the corners"
    ),
    "batchNormalization options.axis=0 + gelu": (
        "section gelu's formula, in float64, is 34 ULP from what the case expects, and the case allows 24"
    ),
    "[pad] Throw if building pad for scalar input.": "section pad allows any rank",
    "[prelu] Throw if the shape of slope is not broadcastable to the shape of input.": (
        "section prelu broadcasts, and the case passes one operand twice"
    ),
}


@pytest.fixture(scope="module")
def conformance(public_data):
    return read_cases(public_data("webnn-cases"), "conformance")


def test_validation(public_data):
    cases = read_cases(public_data("webnn-cases"), "validation")
    faults = {case["name"]: fault for case in cases if (fault := validation_fault(case))}
    assert faults.keys() == CONTRADICTED.keys() & {case["name"] for case in cases}, faults


@pytest.mark.parametrize("exported", [False, True], ids=["on the CPU", "exported to onnxruntime"])
def test_conformance(conformance, exported):
    outcomes = run_conformance(conformance, None if exported else trivium.create_context(accelerated=False))
    assert outcomes.refused == {}
    assert {name: fault for name, fault in outcomes.wrong.items() if name not in CONTRADICTED} == {}
    assert len(outcomes.passed) >= 0.995 * len(conformance)


def test_a_case_of_each_operator_on_the_gpu(conformance, on_gpu):
    """Every case compiles shaders, so the whole set is left to `python -m tests.api.webnn.cases`."""
    cases = list({case["file"]: case for case in conformance}.values())
    outcomes = run_conformance(cases, on_gpu)
    assert len(outcomes.passed) >= 0.9 * len(cases), (outcomes.wrong, outcomes.refused)
