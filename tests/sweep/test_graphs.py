"""A sample of the random graphs. Their module runs a thousand for each provider."""

import pytest

from tests.sweep.graphs import REFUSED, RIGHT, UNDEFINED, WARNED, verdicts


@pytest.mark.parametrize(
    ("device", "count"), [("onnxruntime:cpu", 10), ("openvino:cpu", 20), ("wgpu:0", 4), ("numpy:cpu", 4)]
)
def test_no_answer_is_wrong_without_a_warning(device, count, gpu):
    found = [verdict for seed in range(count) for verdict in verdicts(device, seed)]
    assert set(found) <= {RIGHT, WARNED, REFUSED, UNDEFINED}
    assert found.count(RIGHT) > 0.8 * len(found)
