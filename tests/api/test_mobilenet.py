"""The built-in MobileNetV2 is repeatable, and sensitive enough to reveal a wrong kernel."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from trivium.mobilenet import mobilenet_v2


def logits(model, seed):
    image = np.random.default_rng(seed).standard_normal((1, 3, 64, 64), np.float32)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"pixel_values": image})[0]


def test_it_is_valid_and_has_the_published_size():
    model = mobilenet_v2()
    onnx.checker.check_model(model, full_check=True)
    assert round(sum(np.prod(weight.dims) for weight in model.graph.initializer) / 1e6, 1) == 3.5
    assert len({node.name for node in model.graph.node}) == len(model.graph.node)


def test_the_seed_fixes_the_weights():
    assert mobilenet_v2(1, 32, 0.25) == mobilenet_v2(1, 32, 0.25) != mobilenet_v2(2, 32, 0.25)


@pytest.mark.parametrize("seed", range(3))
def test_logits_follow_the_image_and_not_the_rounding(seed):
    model = mobilenet_v2(seed, size=64, width=0.35)
    exact = logits(model, 0)
    assert np.abs(logits(model, 1) - exact).max() > 5e-2 * np.abs(exact).max()
    for weight in model.graph.initializer:
        rounded = numpy_helper.to_array(weight).astype(np.float16).astype(np.float32)
        weight.CopyFrom(numpy_helper.from_array(rounded, weight.name))
    assert np.abs(logits(model, 0) - exact).max() < 5e-3 * np.abs(exact).max()
