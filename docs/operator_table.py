"""Writes docs/operators.md from each provider's own answers. Run it with `python -m docs.operator_table`."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from tests.node_cases import NodeCase, node_cases
from trivium.graph.model import Model
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold, shape_inputs
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.providers.wgpu.operators.table import NEWEST_OPSET, OPERATORS

PAGE = Path(__file__).with_name("operators.md")
WGPU = Device("wgpu:0", "gpu", "wgpu", space="wgpu:0")
"""With no capabilities of its own, it stands for an adapter at WebGPU's minimum limits."""

_EXAMPLES = 3
_EVERYDAY = {"float32", "int64", "int32", "uint8", "int8", "bool", "float16", "bfloat16"}

_TEMPLATE = """\
# Operators

Which operators each provider runs. An operation that a provider refuses goes to another device, and
`graph.explain()` gives the reason. `python -m docs.operator_table` writes this page; do not edit it.

## ONNX operators by provider

Each provider is asked about the operator's {count} plainest ONNX node tests, which use the newest opset, and
takes all (`yes`), `some` or none (`-`) of them. Other types, attributes and opsets can get another answer.
`folded` operators are worked out at compile time once shapes are known. The NPU column is the emulated
stand-in's; a real NPU's driver decides for itself.

Engines: {versions}.

{table}

## Other operators on wgpu

{others}

## Types on wgpu

No type needs an optional WebGPU feature.

| type | how it is computed |
|---|---|
| float32 | natively; subnormal values may count as zero |
| float16, bfloat16, float8 except e8m0, float4 | in float32, rounded after each operation |
| bool, integers of 2 to 32 bits | in 32 bits, wrapping as the type would |
| int64, uint64 | exactly, in pairs of 32-bit words |
| float64 | only moved (`Reshape`, `Gather`, `Where` and the like); arithmetic and casts are refused |
| string, complex, sequence, optional | refused |

An integer operation that would have to round through float32, such as `ReduceL2` of int64, is refused.

## Behaviour on wgpu

- NaN and infinities propagate as in onnxruntime. `ReduceMax`, `ReduceMin` and `MaxPool` give NaN if any
  element is NaN, and `ArgMax` and `TopK` rank NaN highest.
- An index that is out of range at run time raises `DataError` when the result is read. An integer divided
  by zero gives zero.
- When a scatter without a reduction names one place twice, which ONNX forbids, that element is undefined.
- Inputs that fix a shape or an axis (`axes`, `pads`, `sizes`, `k`) must be constants, follow from shapes,
  or be small inputs of the model. Kernels are compiled for their values.
- Operators follow opsets 7 to {opset}. An attribute or input that a kernel does not know is a refusal.

| operator | refused |
|---|---|
| `Dropout` | in training mode with a ratio above 0 |
| `GRU`, `LSTM`, `RNN` | over 2,048 hidden units |
| `MaxUnpool` | with an `output_shape` other than the natural one |
| `Resize` | linear or cubic interpolation of integers |
| `RoiAlign` | `sampling_ratio=0` |
| `LinearAttention`, `LogCumSumExp` | over 32 steps |
| `Scan` | over 32 steps, or with a body that reads a computed outer value |
| `ScatterElements`, `ScatterND` | a mean of integers; a reduction of over 65,000 steps in sequence |
"""


def versions() -> str:
    return ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("onnx", "onnxruntime", "openvino")
    )


def examples() -> dict[str, list[Model]]:
    """For each operator, its plainest node tests, with shapes fixed."""
    cases: dict[str, list[NodeCase]] = {}
    for case in sorted(node_cases().values(), key=_oddness):
        nodes = onnx.ModelProto.FromString(case.model).graph.node
        if len(nodes) == 1 and "_expanded" not in case.name:
            cases.setdefault(f"{nodes[0].domain}.{nodes[0].op_type}".removeprefix("."), []).append(case)
    return {name: [_fixed(case) for case in cases[name][:_EXAMPLES]] for name in sorted(cases, key=str.lower)}


def answer(device: Device, models: Sequence[Model]) -> str:
    provider = registry.provider(device.provider)
    taken = [not provider.support(device, model) for model in models if model.operations]
    return "folded" if not taken else "yes" if all(taken) else "some" if any(taken) else "-"


def render() -> str:
    found = {
        device.id: device for device in registry.discover(True, ("onnxruntime", "openvino", "numpy")).devices
    }
    columns = {
        "wgpu": WGPU,
        "onnxruntime": found["onnxruntime:cpu"],
        "OpenVINO CPU": found["openvino:cpu"],
        "NPU (emulated)": next(each for each in found.values() if each.kind == "npu"),
        "numpy": found["numpy:cpu"],
    }
    models = examples()
    others = ", ".join(f"`{name}`" for name in sorted(OPERATORS.keys() - models.keys()))
    table = "\n".join(_rows(columns, models))
    return _TEMPLATE.format(
        versions=versions(), table=table, others=f"{others}.", opset=NEWEST_OPSET, count=_EXAMPLES
    )


def _rows(columns: Mapping[str, Device], models: Mapping[str, Sequence[Model]]) -> Iterator[str]:
    yield f"| operator | {' | '.join(columns)} |"
    yield "|---" * (len(columns) + 1) + "|"
    for name, model in models.items():
        yield f"| `{name}` | {' | '.join(answer(device, model) for device in columns.values())} |"


def _oddness(case: NodeCase) -> tuple[bool, int, str]:
    values = [*case.inputs.values(), *case.outputs]
    plain = all(isinstance(each, np.ndarray) and each.dtype.name in _EVERYDAY for each in values)
    return not plain, len(case.name), case.name


def _fixed(case: NodeCase) -> Model:
    model = load(case.model)
    arrays = {
        name: x for name, x in case.inputs.items() if isinstance(x, np.ndarray) and name in model.inputs
    }
    model = fold(model, {name: x.shape for name, x in arrays.items()})
    return fold(model, values={name: arrays[name] for name in shape_inputs(model)})


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
