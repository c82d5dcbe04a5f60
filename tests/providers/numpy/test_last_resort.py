"""The last resort: custom functions, and the evaluator on old opsets and containers."""

import numpy as np
import pytest

from tests.providers.running import REFERENCE, error, normal, parse, prepare, refusals
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError

NUMPY = "numpy:cpu"


def custom(**code):
    text = "(float[3] x) => (y) { y = trivium.custom.Scale<factor = 2.0>(x) }"
    return parse(text, custom_operators=[CustomOperator("Scale", **code)])


def test_a_custom_function_gets_attributes_and_its_result_the_declared_type():
    model = custom(function=lambda x, factor: x.astype(np.float64) * factor)
    np.testing.assert_array_equal(prepare(NUMPY, model)(normal(3))[0], normal(3) * 2, strict=True)
    assert (
        "custom" in refusals(REFERENCE, model)["Scale"]
        and "custom" in refusals("openvino:cpu", model)["Scale"]
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, factor: None, "is a NoneType"),
        (lambda x, factor: (x, x), "returned 2 values"),
        (lambda x, factor: x[:2], r"is float32\[2\]; the model expects float32\[3\]"),
        (lambda x, factor: x * 1j, "is complex64"),
        (lambda x, factor: 1 / 0, "raised ZeroDivisionError"),
        (lambda x, factor: np.multiply(x, factor, out=x), "read-only"),
    ],
)
def test_a_faulty_custom_function_is_named(function, message):
    with pytest.raises(DataError, match=f"'Scale'.*{message}"):
        prepare(NUMPY, custom(function=function))(normal(3))


def test_a_custom_operator_with_only_a_shader_is_refused_even_after_one_with_a_function():
    assert not refusals(NUMPY, custom(function=lambda x, factor: x))
    assert "no Python function" in refusals(NUMPY, custom(wgsl="fn main() {}"))["Scale"]


def test_a_custom_function_runs_inside_a_branch():
    text = """(bool c, float[3] x) => (y) { y = If(c) <
        then_branch = t () => (float[3] a) { a = trivium.custom.Scale<factor = 2.0>(x) },
        else_branch = e () => (float[3] b) { b = Neg(x) }> }"""
    model = parse(text, custom_operators=[CustomOperator("Scale", function=lambda x, factor: x * factor)])
    assert np.array_equal(prepare(NUMPY, model)(np.array(True), normal(3))[0], normal(3) * 2)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("node", ["Softmax(x)", "LogSoftmax<axis = 1>(x)", "Hardmax<axis = 1>(x)"])
def test_softmax_has_its_own_opsets_meaning(node, opset):
    model = parse(f"(float[2, 3, 4] x) => (y) {{ y = {node} }}", opset)
    actual, expected = (prepare(device, model)(normal(2, 3, 4))[0] for device in (NUMPY, REFERENCE))
    assert error(actual, expected) < 1e-6


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Optional(x)",
        "y = Optional<type = float[2]>()",
        "o = Optional(x) y = OptionalGetElement(o)",
        "o = Optional<type = float[2]>() y = OptionalHasElement(o)",
        "s = SequenceConstruct(x, x) y = Optional(s)",
    ],
)
def test_an_optional_is_its_value_or_none_as_on_the_reference(nodes):
    model = parse(f"(float[2] x) => (y) {{ {nodes} }}")
    actual, expected = (prepare(device, model)(normal(2))[0] for device in (NUMPY, REFERENCE))
    assert type(actual) is type(expected) and np.array_equal(actual, expected)
