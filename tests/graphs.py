"""Small models for tests, and onnxruntime's answers for them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from trivium.graph.builder import ModelBuilder
from trivium.graph.onnx.export import to_proto
from trivium.tuner.verify.accuracy import error


def parse(text, opset=21, **constants):
    """A model from ONNX's text form. A node whose first output is `y` is named `y_op`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    for node in model.graph.node:
        node.name = node.name or f"{node.output[0]}_op"
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()
    )
    return model


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def perceptron(layers=4, rows=128, width=256):
    """`matmul0_op`, `tanh0_op`, … from `x` to `y`: by default large enough to be worth tuning."""
    body = "".join(f"matmul{i} = MatMul(tanh{i - 1}, w{i}) tanh{i} = Tanh(matmul{i}) " for i in range(layers))
    body = body.replace("tanh-1", "x") + f"y = Neg(tanh{layers - 1})"
    weights = {f"w{i}": normal(width, width, seed=i, scale=width**-0.5) for i in range(layers)}
    return parse(f"g (float[{rows}, {width}] x) => (float[{rows}, {width}] y) {{ {body} }}", **weights)


def random_graph(random, size):
    """Operations on 4×4 tensors, each reading any earlier ones, with several outputs."""
    builder = ModelBuilder()
    values = [builder.input(name, [4, 4]) for name in ("x", "z")]
    weight = builder.constant(normal(4, 4, scale=0.5), "w")
    for index in range(size):
        op_type = random.choice(["Add", "Mul", "Sub", "MatMul", "Relu", "Sigmoid", "Transpose"])
        inputs = [random.choice(values)]
        if op_type in ("Add", "Mul", "Sub", "MatMul"):
            inputs.append(random.choice([*values, weight]))
        values.append(builder.add(op_type, *inputs, name=f"op{index}", output=f"v{index}"))
    read = {name for operation in builder.operations for name in operation.inputs}
    outputs = [name for name in values[2:] if name not in read or random.random() < 0.2]
    return to_proto(builder.build(*outputs))


def expected(model, inputs):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def assert_right(graph, model, inputs, tolerance=1e-4):
    outputs, wanted = graph.run(inputs), expected(model, inputs)
    assert list(outputs) == list(wanted)
    assert max(error(outputs[name], wanted[name]) for name in wanted) <= tolerance
