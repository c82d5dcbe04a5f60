"""ONNX's node tests, with wgpu as the only device."""

import os

import pytest

import trivium
from tests.node_cases import node_cases, run_cases

EXPLAINED = {
    "test_attention_4d_causal_fp16_expanded": (
        "each operation rounds to float16, which leaves 2 of 192 elements two units in the last place out"
    ),
}


@pytest.mark.timeout(1200)
def test_node_cases_pass_or_are_refused_with_a_reason(gpu, monkeypatch):
    """A sample of the cases. After changing a lowering, run them all with TRIVIUM_TEST_ALL_CASES=1."""
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    context = trivium.create_context(devices=[gpu.id], emulate=True)

    def run(case):
        return context.compile(case.model, samples=[case.inputs], budget=0).run(case.inputs).values()

    cases = list(node_cases().values())[:: 1 if os.environ.get("TRIVIUM_TEST_ALL_CASES") else 5]
    outcomes = run_cases(run, cases)
    print(outcomes)
    assert not outcomes.crashed
    assert {name: how for name, how in outcomes.mismatched.items() if name not in EXPLAINED} == {}
    assert [name for name, reason in outcomes.refused.items() if "failed while" in reason] == []
    assert len(outcomes.passed) >= 0.8 * len(cases), str(outcomes)
