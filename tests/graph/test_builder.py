"""Models built in code."""

import numpy as np
import pytest

from tests.graph.building import floats, op_types, run
from trivium.graph.builder import ModelBuilder
from trivium.graph.errors import ModelError
from trivium.graph.model import Operation


def test_a_model_is_typed_and_holds_only_what_its_outputs_need():
    builder, weights, x = ModelBuilder(), floats(4, 6), floats(3, 4)
    product = builder.add("MatMul", builder.input("x", ["batch", 4]), weights)
    builder.add("Add", product, floats(6))
    model = builder.build(builder.add("Reshape", product, [0, 2, 3], output="y"))
    assert op_types(model) == ["MatMul", "Reshape"] and len(model.constants) == 2
    assert str(model.types["y"]) == "float32[batch, 2, 3]"
    assert weights.flags.writeable and not any(array.flags.writeable for array in model.constants.values())
    np.testing.assert_allclose(run(model, x=x)[0], (x @ weights).reshape(3, 2, 3), atol=1e-5)


def test_names_never_collide():
    first = ModelBuilder()
    base = first.build(first.add("Neg", first.input("Abs", [2])))
    builder = ModelBuilder(base)
    builder.append(base.operations[0])
    builder.append(Operation.make("halves", "Split", ["Neg"], ["Add", "constant"], num_outputs=2))
    total = builder.add("Add", builder.add("Abs", "Add"), builder.add("Neg", "constant"))
    model = builder.build(builder.add("Mul", total, np.float32([2])))
    assert run(model, Abs=np.float32([1, 5]))[0].tolist() == [12]


def test_operands_that_do_not_fit_are_an_error():
    builder = ModelBuilder()
    with pytest.raises(ModelError, match="MatMul"):
        builder.build(builder.add("MatMul", builder.input("x", [2, 3]), floats(4, 4)))
