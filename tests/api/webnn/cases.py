"""Runs the web-platform-tests' WebNN cases on any context, or on plain onnxruntime.

python -m tests.api.webnn.cases FOLDER [--devices wgpu] [--match conv2d]
"""

import argparse
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import trivium
from trivium.graph.errors import UnsupportedError
from trivium.webnn.builder import GraphBuilder


def read_cases(folder, kind):
    """The cases of `conformance.jsonl` or `validation.jsonl`."""
    return [json.loads(line) for line in (Path(folder) / f"{kind}.jsonl").read_text("utf-8").splitlines()]


def snake_case(name):
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.replace("NaN", "Nan")).lower()


def on_onnxruntime(builder, outputs, inputs):
    """Runs the exported model on onnxruntime as it comes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(builder.to_onnx(outputs).SerializeToString(), options)
    return dict(zip(outputs, session.run(list(outputs), inputs), strict=True))


def on_context(builder, outputs, inputs):
    return builder.build(outputs).run(inputs)


def array_of(entry):
    shape, dtype = entry["descriptor"]["shape"], entry["descriptor"]["dataType"]
    with np.errstate(over="ignore"):
        data = np.array(entry["data"], dtype)
    return np.full(shape, data, dtype) if data.ndim == 0 else data.reshape(shape)


def build_case(case, builder):
    """Adds a conformance case to the builder. Returns its output operands and its input arrays."""
    operands, inputs = {}, {}

    def resolve(value):
        if isinstance(value, list):
            return [resolve(item) for item in value]
        if not isinstance(value, str):
            return value
        if value not in operands and value in case["inputs"]:
            array = array_of(case["inputs"][value])
            if case["inputs"][value].get("constant"):
                operands[value] = builder.constant(array)
            else:
                operands[value], inputs[value] = builder.input(value, array.shape, array.dtype), array
        return operands.get(value, value)

    for operator in case["operators"]:
        arguments, options = [], {}
        for argument in operator["arguments"]:
            for key, value in argument.items():
                if key == "options":
                    options = {snake_case(name): resolve(each) for name, each in value.items()}
                else:
                    arguments.append(resolve(value))
        made = getattr(builder, snake_case(operator["name"]))(*arguments, **options)
        names = operator["outputs"]
        operands.update({names: made} if isinstance(names, str) else zip(names, made, strict=True))
    return {name: operands[name] for name in case["expectedOutputs"]}, inputs


def distance(actual, expected, metric):
    """The largest error, in representable values (`ULP`) or absolute (`ATOL`)."""
    if actual.dtype.kind != "f":
        return np.abs(np.atleast_1d(actual).astype(object) - np.atleast_1d(expected).astype(object)).max()
    if (np.isnan(actual) != np.isnan(expected)).any():
        return np.inf
    differs = (actual != expected) & ~np.isnan(expected)
    pair = [actual[differs], expected[differs]]
    if metric == "ULP":
        pair = [np.copysign(np.abs(each).view(f"u{each.itemsize}").astype(np.float64), each) for each in pair]
    return np.abs(pair[0].astype(np.float64) - pair[1]).max(initial=0)


def mismatch(case, results):
    """What is wrong with these results, or `None`."""
    metric, allowed = case["tolerance"]["metric"], case["tolerance"]["value"]
    for name, entry in case["expectedOutputs"].items():
        actual, expected = results[name], array_of(entry)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        if (error := distance(actual, expected, metric)) > allowed:
            return f"{name} is off by {error:g} {metric}; {allowed} is allowed"
    return None


@dataclass
class Outcomes:
    """Case names, with the reason for each that did not pass."""

    passed: list = field(default_factory=list)
    refused: dict = field(default_factory=dict)
    wrong: dict = field(default_factory=dict)


def run_conformance(cases, context=None, run=None):
    """`run(builder, outputs, inputs)` gives the results: by default on the context, else on onnxruntime."""
    run = run or (on_context if context else on_onnxruntime)
    outcomes = Outcomes()
    for case in cases:
        builder = GraphBuilder(context)
        try:
            fault = mismatch(case, run(builder, *build_case(case, builder)))
        except UnsupportedError as error:
            outcomes.refused[case["name"]] = str(error)
            continue
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if fault:
            outcomes.wrong[case["name"]] = fault
        else:
            outcomes.passed.append(case["name"])
    return outcomes


def validation_fault(case):
    """How the builder departs from a validation case, or `None`."""
    builder = GraphBuilder()
    operands = {
        name: builder.input(name, each["shape"], each["dataType"]) for name, each in case["inputs"].items()
    }

    def resolve(value):
        if isinstance(value, list):
            return [resolve(item) for item in value]
        return operands[value["operand"]] if isinstance(value, dict) else value

    arguments, options = [], {}
    for argument in case["arguments"]:
        if isinstance(argument, dict) and "operand" not in argument:
            options = {snake_case(name): resolve(value) for name, value in argument.items()}
        elif argument is not None:
            arguments.append(resolve(argument))
    try:
        made = getattr(builder, snake_case(case["operator"]))(*arguments, **options)
    except TypeError as error:
        labelled = not options.get("label") or f"[{options['label']}]" in str(error)
        return None if "error" in case and labelled else f"raised {error}"
    found = [
        {"dataType": each.data_type, "shape": list(each.shape)}
        for each in (made if isinstance(made, list) else [made])
    ]
    return None if found == case.get("outputs") else f"gave {found}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--devices", nargs="+", help="default: plain onnxruntime")
    parser.add_argument("--match", default="", help="a regular expression for case names")
    arguments = parser.parse_args()
    context = arguments.devices and trivium.create_context(devices=arguments.devices, emulate=True)
    cases = [
        case
        for case in read_cases(arguments.folder, "conformance")
        if re.search(arguments.match, case["name"])
    ]
    outcomes = run_conformance(cases, context)
    for name, fault in outcomes.wrong.items():
        print(f"wrong: {name}: {fault}")
    for reason, count in Counter(outcomes.refused.values()).most_common():
        print(f"refused {count}: {reason}")
    print(f"{len(outcomes.passed)} of {len(cases)} passed")


if __name__ == "__main__":
    main()
