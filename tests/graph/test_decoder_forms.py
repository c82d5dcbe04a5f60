"""The forms of onnxruntime's decoder operators give its answers, on the cases that wgpu is held to."""

import pytest

import trivium
from tests.decoders import decoder, looped, steps
from tests.graphs import expected
from tests.providers.wgpu.operators import layer_cases
from tests.providers.wgpu.operators.drawing import Draw
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.load import load
from trivium.graph.passes import rewrite
from trivium.tuner.verify.accuracy import error


@pytest.mark.parametrize("drawer", [layer_cases.group_query_attention, layer_cases.gather_block_quantized])
def test_a_form_gives_the_operators_answers(drawer):
    rewritten = 0
    for seed in range(24):
        case = drawer(Draw(seed))
        model = load(case.proto)
        (operation,) = model.operations
        for form in rewrite.equivalent_forms(model, operation):
            assert not any(each.domain for each in form.operations)
            answers = expected(to_proto(rewrite.apply(model, {operation.name: form})), case.feeds)
            for name, wanted in expected(case.proto, case.feeds).items():
                assert error(answers[name], wanted) <= 1e-5, (seed, name)
            rewritten += 1
    assert rewritten >= 8


def test_openvino_alone_runs_a_decoder_with_grouped_queries():
    model = decoder("group_query")
    feeds = list(steps(model, [5, 1, 1, 3]))
    with trivium.compile(model, devices=["openvino:cpu"]) as graph, graph.stream() as stream:
        for feed, wanted in zip(feeds, looped(model, feeds)[0], strict=True):
            assert error(stream.run(feed)["logits"], wanted) <= 1e-4
        assert list(graph.statistics().devices) == ["openvino:cpu"]
