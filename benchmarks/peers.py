"""The engines that Trivium is compared with, each set up as its own users would.

Each takes a model's path or bytes, and gives a function from named inputs to the list of outputs.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


def plain_onnxruntime(model):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def plain_openvino(model):
    """At float32, since the default of bf16, on a CPU that has it, is not the same answer."""
    import openvino

    core = openvino.Core()
    source = core.read_model(model) if isinstance(model, bytes) else model
    compiled = core.compile_model(source, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: compiled(inputs).to_tuple()


PEERS = {"onnxruntime": plain_onnxruntime, "openvino": plain_openvino}
