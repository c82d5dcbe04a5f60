"""Builds small models and runs them through the wgpu provider alone."""

import numpy as np
import onnx
import onnx.helper
import onnx.numpy_helper

from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu import WgpuProvider

PROVIDER = WgpuProvider()


def node(op_type, inputs, outputs, **attributes):
    """Names are separated by spaces. The node is named after its first output."""
    names = outputs.split()
    return onnx.helper.make_node(op_type, inputs.split(), names, name=names[0], **attributes)


def build(nodes, feeds, constants=None, outputs="y", opset=23):
    """An ONNX model whose inputs are like the feeds."""
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    weights = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    graph = onnx.helper.make_graph(nodes, "test", inputs, results, weights)
    proto = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10)
    return onnx.shape_inference.infer_shapes(proto, data_prop=True)


def prepare(proto, feeds):
    return fold(load(proto), shapes={name: x.shape for name, x in feeds.items()})


def execute(executable, model, feeds, device):
    memory = PROVIDER.memory(device)
    inputs = [memory.allocate(model.types[name]) for name in model.inputs]
    outputs = [memory.allocate(model.types[name]) for name in model.outputs]
    for name, buffer in zip(model.inputs, inputs, strict=True):
        memory.upload(np.asarray(feeds[name]), buffer)
    executable.bind(inputs, outputs)()
    return memory.download_all(outputs)


def run(model, feeds, device, **options):
    """The outputs of a folded `Model`. Options go to `Settings.options`."""
    settings = Settings(options=tuple(sorted(options.items())))
    return execute(PROVIDER.compile(device, model, settings, Effort()), model, feeds, device)
