"""Identify a model by its content, the same on every machine."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from trivium.graph import limits
from trivium.graph.model import Model, ValueType
from trivium.graph.onnx.types import element_type
from trivium.graph.weights import contiguous, release_pages

_REMEMBERED_BYTES = 16 * limits.KIB
_CHUNK_BYTES = 16 * limits.MIB
# Digests by the array that owns the memory, and then by view, so that each fold's own views are found too.
_digests: dict[int, dict[tuple[Any, ...], bytes]] = {}
_fingerprints: weakref.WeakKeyDictionary[Model, str] = weakref.WeakKeyDictionary()


def fingerprint(model: Model) -> str:
    """32 hexadecimal digits that change with the operations, names, input types, opsets or any weight.

    They guard against accidents, not against someone who sets out to make two models collide.
    """
    if (known := _fingerprints.get(model)) is not None:
        return known
    names = sorted(model.constants)
    structure = [
        sorted(model.opsets.items()),
        [(name, _describe(model.types[name])) for name in model.inputs],
        model.outputs,
        [
            (each.name, each.domain, each.op_type, each.inputs, each.outputs, len(each.attribute_protos))
            for each in model.operations
        ],
        [(name, element_type(model.constants[name].dtype), model.constants[name].shape) for name in names],
        [
            (key, _describe_code(custom.function), _describe_code(custom.wgsl))
            for key, custom in sorted(model.custom_operators.items())
        ],
    ]
    hasher = xxhash.xxh3_128(json.dumps(structure).encode())
    for operation in model.operations:
        for attribute in operation.attribute_protos:
            hasher.update(xxhash.xxh3_128_digest(attribute.SerializeToString(deterministic=True)))
    for name in names:
        hasher.update(array_digest(model.constants[name]))
    release_pages(model)
    _fingerprints[model] = hasher.hexdigest()
    return _fingerprints[model]


def _describe(type: ValueType) -> object:
    if type.container is not None:
        return type.container.hex()
    shape = type.shape and [
        size if size is None or isinstance(size, str) else int(size) for size in type.shape
    ]
    return None if type.dtype is None else element_type(type.dtype), shape


def _describe_code(code: object) -> str | None:
    if code is None or isinstance(code, str):
        return code
    return getattr(code, "__qualname__", type(code).__qualname__)


def array_digest(array: np.ndarray) -> bytes:
    """Of the elements in C order. It is remembered for a large array that cannot change."""
    if array.dtype.kind in "OU":
        return xxhash.xxh3_128_digest(json.dumps([str(each) for each in array.flat]).encode())
    if array.nbytes < _REMEMBERED_BYTES:
        return xxhash.xxh3_128_digest(array.tobytes())
    if array.flags.writeable:
        return _hash(array)
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if id(owner) not in _digests:
        weakref.finalize(owner, _digests.pop, id(owner), None)
    views = _digests.setdefault(id(owner), {})
    view = (array.ctypes.data, array.shape, array.strides, array.itemsize)
    if view not in views:
        views[view] = _hash(array)
    return views[view]


def _hash(array: np.ndarray) -> bytes:
    hasher = xxhash.xxh3_128()
    for chunk in _chunks(array):
        hasher.update(
            (chunk if chunk.flags.c_contiguous else contiguous(chunk)).reshape(-1).view(np.uint8).data
        )
        if array.flags.c_contiguous:
            release_pages(chunk)
    release_pages(array)
    return hasher.digest()


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views that cover the array in C order, each small enough to copy or to hold resident."""
    rows = _CHUNK_BYTES // (array.nbytes // len(array))
    if rows:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _chunks(row)
