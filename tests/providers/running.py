"""Builds small models from text, and runs them on one device through its provider."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.numpy_helper
import onnx.parser

from trivium.graph.errors import UnsupportedError
from trivium.graph.onnx.load import load
from trivium.providers import registry
from trivium.providers.interface import HOST, Effort, Settings

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = "onnxruntime:cpu"


def parse(text, opset=20, custom_operators=(), **constants):
    domains = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "trivium.custom": 1'
    header = f"<ir_version: 10, opset_import: [{domains}]>"
    proto = onnx.parser.parse_model(f"{header} test {text}")
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return load(proto, custom_operators=custom_operators)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def find(identifier):
    """A device and its provider."""
    name = identifier.partition(":")[0]
    found = registry.discover(identifier.endswith(("npu", "webgpu", "qnn", "wgpu:0")), [name])
    return next(x for x in (*found.devices, *found.on_request) if x.id == identifier), registry.provider(name)


def refusals(identifier, model):
    """Reasons by operator type."""
    device, provider = find(identifier)
    return {model.by_name[name].op_type: reason for name, reason in provider.support(device, model).items()}


def prepare(identifier, model, settings=None, effort=None):
    """A function from input arrays to the list of outputs. Raises if the device refuses an operation."""
    if refused := refusals(identifier, model):
        raise UnsupportedError(str(refused))
    return compiled(find(identifier)[0], model, settings, effort)


def compiled(device, model, settings=None, effort=None):
    provider = registry.provider_of(device)
    executable = provider.compile(device, model, settings or Settings(), effort or Effort())
    if device.space == HOST:
        return lambda *inputs: executable.run(inputs)
    memory = provider.memory(device)

    def run(*inputs):
        sources = [memory.allocate(model.types[name]) for name in model.inputs]
        results = [memory.allocate(model.types[name]) for name in model.outputs]
        for array, buffer in zip(inputs, sources, strict=True):
            memory.upload(array, buffer)
        executable.bind(sources, results)()
        return [memory.download(buffer) for buffer in results]

    return run


def error(actual, expected):
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def start_python(*arguments, path=(), **environment):
    folders = os.pathsep.join(map(str, (*path, ROOT, *filter(None, [os.environ.get("PYTHONPATH")]))))
    variables = {
        k: v for k, v in (os.environ | {"PYTHONPATH": folders} | environment).items() if v is not None
    }
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=variables, stdout=pipe, stderr=pipe, text=True
    )


def run_python(code, **options):
    """What a fresh interpreter prints. It must succeed, and leave standard error empty."""
    process = start_python("-c", code, **options)
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    return output.strip()


def install(folder, **entry_points):
    """Make a folder on the path look like a package with these providers."""
    metadata = folder / "made_up-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: made-up\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[trivium.providers]", *lines]))


class DictionaryStore:
    def __init__(self):
        self.entries, self.hits = {}, 0

    def get(self, kind, key):
        self.hits += (kind, key) in self.entries
        return self.entries.get((kind, key))

    def put(self, kind, key, data):
        self.entries[kind, key] = data
