"""All of onnx's node tests, on the default context."""

import dataclasses
import tomllib
from pathlib import Path

import pytest

import trivium
from tests.node_cases import difference, node_cases, run_cases

FAILURES = tomllib.loads((Path(__file__).parent / "node_failures.toml").read_text())["failure"]


@pytest.mark.timeout(900)
def test_all_pass_but_those_that_are_listed_with_a_reason():
    context, answers = trivium.create_context(), {}
    listed = {name for failure in FAILURES for name in failure["cases"]}
    random = {name for failure in FAILURES if failure.get("random") for name in failure["cases"]}

    def run(case):
        # Few cases are large enough to be raced, and for those a short race will do.
        answers[case.name] = list(context.compile(case.model, budget=0.2).run(case.inputs).values())
        return answers[case.name]

    outcomes = run_cases(run)
    assert (outcomes.refused, outcomes.crashed) == ({}, {})
    # Random draws may match by chance.
    assert outcomes.mismatched.keys() - random == listed - random
    assert len(outcomes.passed) >= 0.96 * len(node_cases())
    for name in listed - random:
        assert (
            difference(dataclasses.replace(node_cases()[name], rtol=2e-3, atol=1e-3), answers[name]) is None
        )
