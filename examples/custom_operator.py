"""Add an operator of your own, as Python for the CPU and as WGSL for the GPU. The plan picks between them."""

import numpy as np

import trivium


def snake(x, frequency):
    return x + np.sin(frequency * x) ** 2 / frequency


def snake_shader(x, frequency):
    return f"""
    @group(0) @binding(0) var<storage, read> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) at: vec3u) {{
        if (at.x < arrayLength(&y)) {{
            let wave = sin({frequency} * x[at.x]);
            y[at.x] = x[at.x] + wave * wave / {frequency};
        }}
    }}"""


SNAKE = trivium.CustomOperator("Snake", domain="example", function=snake, wgsl=snake_shader)

context = trivium.create_context(prefer="gpu")
builder = context.create_graph_builder()
outputs = {"y": builder.custom(SNAKE, builder.input("x", [256]) * 0.5, frequency=2.0, label="snake")}
x = np.linspace(-3, 3, 256, dtype=np.float32)

# Exported, it is a node of the domain "example", like one in any other ONNX model.
from_onnx = context.compile(builder.to_onnx(outputs), custom_operators=[SNAKE])
for graph in (builder.build(outputs), from_onnx):
    correct = np.allclose(graph.run({"x": x})["y"], snake(x * 0.5, 2.0), atol=1e-3)
    print(f"snake ran on the {graph.device_for_operations['snake']}; correct: {correct}")
