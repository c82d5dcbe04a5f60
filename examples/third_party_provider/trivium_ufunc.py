"""A whole provider: it runs a few elementwise operators with numpy's ufuncs.

Install it with `pip install ./examples/third_party_provider`, and `trivium devices` lists `ufunc:cpu`.
"""

import numpy as np

from trivium.graph.errors import DataError
from trivium.providers.interface import Device, HostExecutable, Provider

FUNCTIONS = {"Add": np.add, "Mul": np.multiply, "Neg": np.negative, "Tanh": np.tanh}


class UfuncProvider(Provider):
    name = "ufunc"

    def devices(self, emulate):
        return [Device("ufunc:cpu", "cpu", self.name, "numpy ufuncs", engine_version=np.__version__)]

    def support(self, device, model):
        refusals = {}
        for operation in model.operations:
            if operation.domain or operation.op_type not in FUNCTIONS:
                refusals[operation.name] = f"there is no ufunc for {operation.op_type}"
            elif any(model.types[name].dtype != np.float32 for name in operation.reads):
                refusals[operation.name] = "it takes float32 only"
        return refusals

    def compile(self, device, model, settings, effort):
        return UfuncExecutable(model)


class UfuncExecutable(HostExecutable):
    def __init__(self, model):
        self.model = model

    def run(self, inputs):
        values = {**self.model.constants, **dict(zip(self.model.inputs, inputs, strict=True))}
        for operation in self.model.operations:
            try:
                result = FUNCTIONS[operation.op_type](*(values[name] for name in operation.inputs))
            except ValueError as error:
                raise DataError(f"{operation.name!r} rejects its inputs: {error}") from error
            values[operation.outputs[0]] = np.asarray(result, order="C")
        return [values[name] for name in self.model.outputs]
