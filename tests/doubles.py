"""A made-up accelerator, for planner logic and fault injection. onnxruntime does its arithmetic."""

import dataclasses
import time
from dataclasses import dataclass

import numpy as np

from trivium import DeviceError, UnsupportedError
from trivium.graph.model import ValueType
from trivium.graph.passes.extract import extract
from trivium.providers import registry
from trivium.providers.interface import (
    Device,
    DeviceExecutable,
    Effort,
    Launch,
    Memory,
    Provider,
    Settings,
)


@dataclass
class Cell:
    type: ValueType
    array: np.ndarray


class MadeUp(Provider, Memory):
    """One device with its own memory. Tests set its attributes to make it misbehave.

    It remembers its answers, so that on inputs that it has seen it takes just the time that it is told to.
    """

    def __init__(self, name="madeup", kind="gpu", **description):
        self.name = name
        self.device = Device(f"{name}:0", kind, name, "made up", space=f"{name}:0", hardware=name)
        self.device = dataclasses.replace(self.device, **description)
        self.refused = set()
        """Operator types or operation names, as are the next two."""
        self.wrong = set()
        self.uncompilable = set()
        self.wrong_on = lambda inputs: True
        """Which of a subgraph's inputs bring out the faults in `wrong`."""
        self.noise = {}
        """The relative error of an operation at any precision but those in `exact_at`."""
        self.exact_at = ("f32",)
        self.seconds = lambda operation, precision: 0.0
        self.launch_seconds = 0.0
        self.lost = False
        self.uploads, self.downloads, self.launches, self.compiles = 0, 0, 0, 0

    def devices(self, emulate):
        return [self.device]

    def support(self, device, model):
        return {op.name: "made-up refusal" for op in model.operations if self.refused & {op.name, op.op_type}}

    def compile(self, device, model, settings, effort):
        self.check()
        if any(self.uncompilable & {op.name, op.op_type} for op in model.operations):
            raise UnsupportedError("made-up compiler error")
        self.compiles += 1
        return _Executable(self, model, settings.precision or device.precisions[0])

    def time_operations(self, device, model, settings, inputs):
        return {op.name: 1e-5 + self.seconds(op, device.precisions[0]) for op in model.operations}

    def memory(self, device):
        return self

    def allocate(self, type):
        return Cell(type, np.zeros(type.sizes if type.is_static else 0, type.dtype))

    def upload(self, array, buffer):
        self.check()
        self.uploads += 1
        buffer.array = np.array(array)

    def download(self, buffer):
        self.check()
        self.downloads += 1
        return buffer.array.copy()

    def check(self):
        if self.lost:
            raise DeviceError("made-up device loss")


class _Executable(DeviceExecutable):
    def __init__(self, provider, model, precision):
        self.provider, self.model, self.precision = provider, model, precision
        engine = registry.provider("onnxruntime")
        cpu = engine.devices(False)[0]
        pieces = [extract(model, [op.name], op.writes) for op in model.operations]
        self.pieces = [(piece, engine.compile(cpu, piece, Settings(threads=1), Effort())) for piece in pieces]
        self.answers = {}

    def bind(self, inputs, outputs):
        return _Launch(self, inputs, outputs)

    def compute(self, arrays):
        key = tuple((array.shape, array.flat[:4096].tobytes()) for array in arrays)
        if key not in self.answers:
            values = dict(zip(self.model.inputs, arrays, strict=True))
            for piece, executable in self.pieces:
                (op,) = piece.operations
                results = executable.run([values[name] for name in piece.inputs])
                is_wrong = self.provider.wrong & {op.name, op.op_type} and self.provider.wrong_on(arrays)
                factor = 1.5 if is_wrong else 1
                if self.precision not in self.provider.exact_at:
                    factor *= 1 + self.provider.noise.get(op.name, 0)
                values |= {
                    n: np.asarray(r * factor, r.dtype) for n, r in zip(piece.outputs, results, strict=True)
                }
            self.answers[key] = [values[name] for name in self.model.outputs]
        return self.answers[key]


class _Launch(Launch):
    def __init__(self, executable, inputs, outputs):
        self.executable, self.inputs, self.outputs = executable, inputs, outputs

    def __call__(self):
        executable, provider = self.executable, self.executable.provider
        provider.check()
        provider.launches += 1
        work = sum(provider.seconds(op, executable.precision) for op in executable.model.operations)
        if seconds := provider.launch_seconds + work:
            time.sleep(max(seconds, 0))
        for cell, array in zip(self.outputs, executable.compute([c.array for c in self.inputs]), strict=True):
            cell.array = array
