"""ONNX's node tests, with wgpu as the only device."""

import os

import trivium
from tests.node_cases import node_cases, run_cases

EXPLAINED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the taps that ceil_mode puts beyond the padding; onnxruntime and PyTorch do not"
    ),
}


def test_node_cases_pass_or_are_refused_with_a_reason(gpu, monkeypatch):
    """Those that only spell out a function's body run with `TRIVIUM_TEST_ALL=1`."""
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    context = trivium.create_context(devices=[gpu.id], emulate=True)

    def run(case):
        return context.compile(case.model, samples=[case.inputs], budget=0).run(case.inputs).values()

    everything = os.environ.get("TRIVIUM_TEST_ALL")
    outcomes = run_cases(
        run, [case for name, case in node_cases().items() if everything or "_expanded" not in name]
    )
    assert not outcomes.crashed
    assert {name: how for name, how in outcomes.mismatched.items() if name not in EXPLAINED} == {}
    assert [name for name, reason in outcomes.refused.items() if "failed while" in reason] == []
    assert len(outcomes.passed) >= 1250, str(outcomes)
