"""Runs the sweep's cases on a device, and judges each element against float64.

python -m tests.sweep.operators openvino:cpu wgpu:0 --seeds 100 --only 'pattern/|Softplus'
"""

import argparse
import collections
import copy
import functools
import os
import re
import sys

import numpy as np

from tests.providers.running import find, prepare
from tests.sweep.cases import families
from tests.sweep.truth import NoTruth, Truth, fault, is_float
from trivium.graph.errors import DataError, ModelError, UnsupportedError
from trivium.graph.onnx.load import load
from trivium.graph.passes.extract import extract
from trivium.graph.passes.fold import fold
from trivium.providers.interface import Settings
from trivium.providers.onnxruntime.options import AS_WRITTEN

DEVICES = {
    "onnxruntime:cpu": Settings(),
    "onnxruntime:cpu/as-written": AS_WRITTEN,
    "onnxruntime:webgpu": Settings(),
    "openvino:cpu": Settings(),
    "openvino:npu": Settings(),
    "wgpu:0": Settings(),
    "wgpu:0/hardware": Settings(options=(("family", "hardware"),)),
    "numpy:cpu": Settings(),
}
RIGHT, REFUSED, UNDEFINED = "right", "refused", "undefined"


class Judge:
    """One trial, with its truth worked out once for all devices."""

    def __init__(self, family, seed):
        self.trial, self._is_open = families()[family](seed), seed % 3 == 2
        self._resizes = any(node.op_type == "Resize" for node in self.trial.proto.graph.node)
        self._answers = functools.cache(self._find_answers)

    def verdict(self, name):
        """`RIGHT`, `REFUSED`, `UNDEFINED`, or what is wrong."""
        identifier, settings = name.partition("/")[0], DEVICES[name]
        device, _ = find(identifier)
        is_half = device.precisions[0] == "f16"
        try:
            model, feeds = self._model(False, is_half)
            answers = self._answers(is_half, exact_ties=device.role == "last-resort" and self._resizes)
            if self._is_open and device.takes_open_shapes:
                model, feeds = self._model(True, is_half)
        except (NoTruth, ModelError):
            return UNDEFINED
        values = {**model.constants, **feeds}
        if model.operations:
            part = extract(model, model.operations)
            try:
                outputs = prepare(identifier, part, settings)(*(feeds[name] for name in part.inputs))
            except (UnsupportedError, DataError):
                return REFUSED
            values.update(zip(part.outputs, outputs, strict=True))
        is_half |= any(value.dtype == np.float16 for value in model.types.values())
        for output, answer in zip(model.outputs, answers, strict=True):
            if problem := fault(values[output], answer, 1e-2 if is_half else 1e-4):
                return f"{output}: {problem}"
        return RIGHT

    def _find_answers(self, is_half, exact_ties):
        model, feeds = self._model(False, is_half)
        return Truth(model, np.float16 if is_half else np.float32, exact_ties=exact_ties).answers(feeds)

    def _model(self, is_open, is_half):
        proto = copy.deepcopy(self.trial.proto)
        for value in proto.graph.input if is_open else ():
            dimensions = value.type.tensor_type.shape.dim
            # Channels and features are fixed in real models, and engines need them to be.
            fixed = 2 if len(dimensions) == 3 else 1
            for axis, dimension in enumerate(dimensions):
                if axis != fixed or not dimension.dim_value:
                    dimension.dim_param = f"size{axis}"
        feeds = {name: np.asarray(x, order="C") for name, x in self.trial.feeds.items()}
        return fold(load(proto)), {name: _as_half(x) if is_half else x for name, x in feeds.items()}


def _as_half(array):
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(array.dtype) if is_float(array) else array


def sweep(devices, seeds, only=""):
    """Yields the family, seed, device, verdict and trial of each case."""
    for family in families():
        if re.search(only, family):
            for seed in seeds:
                judge = Judge(family, seed)
                if os.environ.get("TRIVIUM_LOG"):
                    print(family, seed, judge.trial, file=sys.stderr, flush=True)
                for device in devices:
                    yield family, seed, device, judge.verdict(device), judge.trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=list(DEVICES))
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the families' names")
    arguments = parser.parse_args()
    counts = collections.defaultdict(collections.Counter)
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    for family, seed, device, verdict, trial in sweep(arguments.devices, seeds, arguments.only):
        is_fault = verdict not in (RIGHT, REFUSED, UNDEFINED)
        counts[device]["wrong" if is_fault else verdict] += 1
        if is_fault:
            print(f"{family} {seed} {device} | {verdict} | {trial}", flush=True)
    for device, count in counts.items():
        print(device, dict(count))
    return int(any(count["wrong"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
