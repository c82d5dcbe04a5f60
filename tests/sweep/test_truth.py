"""The judge allows what rounding may do, and no more."""

import numpy as np

from tests.providers.running import parse
from tests.sweep.truth import Truth, fault


def test_jumps_that_cancel_do_not_hide_that_either_may_happen_alone():
    """In each row, one power is just under 1 and the other just over."""
    text = "(float[64, 2] x) => (y) { e = Exp(x) f = Floor(e) y = ReduceSum(f, last) }"
    model = parse(text, last=np.array([-1]))
    near = np.tile(np.float32([-1e-7, 1e-7]), (64, 1))
    (answer,) = Truth(model, np.float16).answers({"x": near})
    assert fault(answer.value + 1, answer, 1e-4) is None
    (answer,) = Truth(model, np.float16).answers({"x": near + 0.4})
    assert fault(answer.value + 1, answer, 1e-4).startswith("64 of 64 wrong")


def test_a_loss_is_as_accurate_as_the_log_softmax_that_defines_it():
    text = "(float[1, 2] x, int64[1] label) => (z, y) { z, y = SoftmaxCrossEntropyLoss(x, label) }"
    _, answer = Truth(parse(text)).answers({"x": np.float32([[49, 0]]), "label": np.array([1])})
    assert fault(np.float32([[0, -49]]), answer, 1e-4) is None
    assert fault(np.float32([[-1e-4, -49]]), answer, 1e-4)
