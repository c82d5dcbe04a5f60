"""Build a small image classifier in code, run it, and export it as ONNX."""

import numpy as np

import trivium

random = np.random.default_rng(0)
context = trivium.create_context()
builder = context.create_graph_builder()


def weights(*shape):
    return builder.constant(random.normal(0, 0.3, shape), "float32")


image = builder.input("image", [1, 3, 32, 32])
features = builder.conv2d(image, weights(8, 3, 3, 3), bias=weights(8), padding=[1, 1, 1, 1], label="stem")
pooled = builder.reshape(builder.average_pool2d(builder.relu(features)), [1, 8])
outputs = {"scores": builder.softmax(pooled @ weights(8, 10) + weights(10), axis=1)}

graph = builder.build(outputs)
inputs = {"image": random.random((1, 3, 32, 32), np.float32)}
scores = graph.run(inputs)["scores"]
print(f"class {scores.argmax()}; the scores add up to {scores.sum():.3f}")
print(graph.device_for_operations)

exported = trivium.compile(builder.to_onnx(outputs))
print("the ONNX model agrees:", np.allclose(exported.run(inputs)["scores"], scores, atol=1e-4))
