"""Choose the opset versions that give the engines the best chance of loading a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx.defs

from trivium.graph.errors import ModelError
from trivium.graph.model import Operation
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
                f"the model uses opset {opsets[domain]} of {domain or 'ai.onnx'}, and the installed onnx knows "
                f"those up to {newest}. Run `pip install -U onnx`, or export with an older opset."
            )
    # onnxruntime, too, supplies the imports that exporters forget.
    completed = {domain: opsets.get(domain) or 1 for domain in sorted(used)}
    if "" not in used:
        completed[""] = min(max(opsets.get("", NEWEST), OLDEST), NEWEST)
    return completed


def loadable_opsets(opsets: Mapping[str, int], operations: Sequence[Operation]) -> Mapping[str, int]:
    """The opsets, with the standard one moved into onnxruntime's range if that changes no operator."""
    version = opsets.get("", NEWEST)
    target = min(max(version, OLDEST), NEWEST)
    if target == version:
        return opsets
    for domain, op_type in operators_used(operations):
        if domain == "" and _since(op_type, version) != _since(op_type, target):
            return opsets
    return {**opsets, "": target}


def _since(op_type: str, version: int) -> int | None:
    schema = find_schema(op_type, "", version)
    return None if schema is None else schema.since_version
