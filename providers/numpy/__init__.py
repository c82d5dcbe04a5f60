"""numpy: the last resort, which runs onnx's reference evaluator and custom operators' Python functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trivium.graph.errors import UnsupportedError
from trivium.providers.interface import Device, Effort, HostExecutable, Missing, Provider, Settings
from trivium.providers.processor import processor_name

if TYPE_CHECKING:
    from trivium.graph.model import Model


class NumpyProvider(Provider):
    name = "numpy"

    def devices(self, emulate: bool) -> Sequence[Device | Missing]:
        import numpy
        import onnx

        version = f"{numpy.__version__} (onnx {onnx.__version__})"
        return (
            Device(
                "numpy:cpu", "cpu", self.name, processor_name(), role="last-resort", engine_version=version
            ),
        )

    def support(self, device: Device, model: Model) -> Mapping[str, str]:
        from trivium.providers.numpy.execution import refusals

        return refusals(model)

    def compile(self, device: Device, model: Model, settings: Settings, effort: Effort) -> HostExecutable:
        from trivium.providers.numpy.execution import Interpreter

        if settings.options:
            raise UnsupportedError(
                f"numpy has no option {settings.options[0][0]!r}. Remove it, or tune the model again."
            )
        return Interpreter(model)
