"""Choose the opset versions that give the engines the best chance of loading a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import onnx
import onnx.defs

from trivium.graph.errors import ModelError
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.operators import find_schema, operators_used

OLDEST = 7
NEWEST = 28
"""onnxruntime, which is the reference, loads the standard opsets from `OLDEST` to `NEWEST`."""
_LARGEST_VERSION = 2**31 - 1


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in imports:
        domain = "" if entry.domain == "ai.onnx" else entry.domain
        if not 0 <= entry.version <= _LARGEST_VERSION:
            raise ModelError(f"the model imports the impossible opset {entry.version}. Export it again.")
        opsets[domain] = entry.version
    return opsets


def complete_opsets(opsets: Mapping[str, int], operations: Sequence[Operation]) -> dict[str, int]:
    """A version for the standard domain and for each other domain in use, and for no more."""
    used = {domain for domain, _ in operators_used(operations)}
    if "" in used and not opsets.get(""):
        raise ModelError(
            "the model does not say which ONNX opset it uses, so it may be truncated. "
            "Download or export it again."
        )
    known = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    for domain, newest in known.items():
        if domain in used and opsets.get(domain, 0) > newest:
            raise ModelError(
                f"the model uses opset {opsets[domain]} of {domain or 'ai.onnx'}, and the installed onnx "
                f"knows those up to {newest}. Run `pip install -U onnx`, or export with an older opset."
            )
    # onnxruntime, too, supplies the imports that exporters forget.
    completed = {domain: opsets.get(domain) or 1 for domain in sorted(used)}
    if "" not in used:
        completed[""] = min(max(opsets.get("", NEWEST), OLDEST), NEWEST)
    return completed


def loadable_opsets(
    opsets: Mapping[str, int], operations: Sequence[Operation], types: Mapping[str, ValueType] | None = None
) -> Mapping[str, int]:
    """The opsets, with the standard one moved into onnxruntime's range if that changes no operation.

    With `types`, an operator that was only extended counts as unchanged where the extension is not used.
    """
    version = opsets.get("", NEWEST)
    target = min(max(version, OLDEST), NEWEST)
    if target == version:
        return opsets
    if types is not None:
        operations = [each for each in operations if not _predates_extension(each, version, types)]
    for domain, op_type in operators_used(operations):
        if domain == "" and _since(op_type, version) != _since(op_type, target):
            return opsets
    return {**opsets, "": target}


def align_broadcasts(model: Model) -> Model:
    """Spell out the `axis` along which opsets before 7 broadcast, which onnx's converter gets wrong."""
    operations, types = [], dict(model.types)
    for operation in model.operations:
        if not operation.domain and {"broadcast", "axis"} <= operation.attributes.keys():
            first, second = (types[name].shape for name in operation.inputs)
            if first is not None and second is not None:
                trailing = len(first) - len(second) - operation.attributes["axis"] % max(len(first), 1)
                name = operation.inputs[1]
                if 0 < trailing <= len(first):
                    aligned, axes = f"{operation.name}/aligned", range(len(second), len(second) + trailing)
                    operations.append(
                        Operation.make(aligned, "Unsqueeze", [name], [aligned], axes=list(axes))
                    )
                    types[aligned], name = ValueType(types[name].dtype, (*second, *[1] * trailing)), aligned
                attributes = tuple(each for each in operation.attribute_protos if each.name != "axis")
                operation = replace(
                    operation, inputs=(operation.inputs[0], name), attribute_protos=attributes
                )
        operations.append(operation)
    return replace(model, operations=tuple(operations), types=types)


def _predates_extension(operation: Operation, version: int, types: Mapping[str, ValueType]) -> bool:
    """Whether an operator that opset 29 extended is used here as it could be before."""
    if operation.domain or _since(operation.op_type, version) != 29:
        return False
    operands = [types[name] for name in operation.inputs if name]
    match operation.op_type:
        case "Gemm":
            return len(operands[0].shape or ()) == 2
        case "GatherND":
            return operands[1].dtype == "int64"
        case "ScatterND":
            return operands[1].dtype == "int64" and operation.attributes.get("reduction") != "mean"
        case "ScatterElements":
            return operation.attributes.get("reduction") != "mean"
    return False


def _since(op_type: str, version: int) -> int | None:
    schema = find_schema(op_type, "", version)
    return None if schema is None else schema.since_version
