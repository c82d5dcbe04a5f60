"""Reads what a caller asked of onnxruntime through its `SessionOptions` and `RunOptions`.

Much of those objects can be written and not read. What they would do to a model is learnt by applying them
to a probe: a graph with the model's inputs, no nodes, and an empty output for each initialiser.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from trivium.graph.errors import UnsupportedError
from trivium.graph.onnx import wire
from trivium.graph.onnx.sources import Opened
from trivium.graph.operators import nested_graphs
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.execution import to_array
from trivium.providers.onnxruntime.options import CONFIG_PREFIX, LEVELS

# Entries cannot be listed, so these are asked for by name: those that bear on answers, and then on memory.
_CONFIG_KEYS = (
    "mlas.disable_kleidiai",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "mlas.qnbit.force_fp32",
    "mlas.use_lut_gemm",
    "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_qdq_constant_folding",
    "session.disable_quant_qdq",
    "session.enable_dq_matmulnbits_fusion",
    "session.enable_quant_qdq_cleanup",
    "session.graph_optimizations_loop_level",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdq_matmulnbits_block_size",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.x64quantprecision",
    "session.disable_prepacking",
)
# A probe writes no file, starts no thread and prints nothing.
_WHILE_PROBING = {
    "optimized_model_filepath": "",
    "enable_profiling": False,
    "intra_op_num_threads": 1,
    "log_severity_level": 4,
}
_probing = threading.Lock()


def settings_of(options: Any, disabled_optimizers: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """The `Settings.options` that give a session of ours what the caller set for theirs."""
    chosen = {"disabled": ",".join(sorted(disabled_optimizers))}
    if options is not None:
        levels = {level: name for name, level in LEVELS.items() if name != "all"}
        chosen["optimization"] = levels.get(options.graph_optimization_level.name, "")
        chosen["arena"] = "" if options.enable_cpu_mem_arena else "off"
        chosen["pattern"] = "" if options.enable_mem_pattern else "off"
        for key in _CONFIG_KEYS:
            with suppress(RuntimeError):  # It is not set.
                chosen[CONFIG_PREFIX + key] = options.get_session_config_entry(key)
    return tuple((name, value) for name, value in chosen.items() if value)


def with_overrides(opened: Opened, options: Any) -> Opened:
    """The model with the initialisers and the dimensions that the options replace.

    Raises `UnsupportedError` if onnxruntime does not take the options.
    """
    graph = opened.proto.graph
    stored = dict(_stored_tensors(graph))
    inputs = [value for value in graph.input if value.name not in stored]
    try:
        with _quietened(options):
            supplied = _supplied(opened, stored, options)
            session = _probe(inputs, stored.keys() - supplied.keys(), supplied, options)
        # The wrapper would ask for the inputs, which the probe does not read.
        values = session._sess.run_with_ort_values({}, list(stored), None) if stored else []
        initializers = {
            name: to_array(engine.load().OrtValue(value))
            for name, value in zip(stored, values, strict=True)
            if name in supplied or value.shape() != [0]
        }
    except Exception as error:
        raise UnsupportedError(engine.complaint(error)) from error
    sizes = {
        (each.name, axis): size
        for each in session.get_inputs()
        for axis, size in enumerate(each.shape)
        if isinstance(size, int)
    }
    return replace(opened, initializers=initializers, input_sizes=sizes)


def has_adapters(run_options: Any) -> bool:
    """Whether LoRA adapters are active. They add inputs to a run, which a probe does not have."""
    try:
        _bare_probe().run(None, {}, run_options)
    except Exception as error:
        return "input" in str(error).lower()
    return False


@cache
def _bare_probe() -> Any:
    with _quietened(engine.load().SessionOptions()) as options:
        return _probe((), (), {}, options)


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """All that onnxruntime takes for an initialiser."""
    nested = (body for node in graph.node for body in nested_graphs(node.attribute))
    for each in (graph, *nested):
        yield from ((tensor.name, tensor) for tensor in each.initializer if tensor.name)
        for node in each.node:
            if node.op_type == "Constant" and node.output and node.attribute:
                yield node.output[0], node.attribute[0].t


def _supplied(
    opened: Opened, stored: Mapping[str, onnx.TensorProto], options: Any
) -> dict[str, onnx.TensorProto]:
    """The tensors whose external data comes from the options. A probe must declare these in full."""
    files = {
        name: entry.value
        for name, tensor in stored.items()
        for entry in tensor.external_data
        if entry.key == "location" and entry.value != wire.OWN_FILE
    }
    # onnxruntime would look for the probe's files in the working directory.
    folders = [Path(), *([opened.path.parent] if opened.path else [])]
    absent = {file for file in {*files.values()} if not any((each / file).exists() for each in folders)}
    supplied = {name: stored[name] for name, file in files.items() if file in absent and not opened.remote}
    while others := files.keys() - supplied.keys():
        try:
            _probe((), (), supplied, options)
            break
        except Exception as error:
            # onnxruntime names an external initialiser that the options have and the probe lacks.
            name = str(error).rpartition("initializer with name ")[2].rstrip().removesuffix(".")
            if name not in others:
                raise
            supplied[name] = stored[name]
    return supplied


def _probe(
    inputs: Iterable[onnx.ValueInfoProto],
    stubs: Iterable[str],
    supplied: Mapping[str, onnx.TensorProto],
    options: Any,
) -> Any:
    model = onnx.ModelProto(ir_version=10, opset_import=[onnx.OperatorSetIdProto(version=17)])
    model.graph.input.extend(inputs)
    for name in (*stubs, "trivium.probe"):  # A graph needs an output.
        model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=[0])
    for name, tensor in supplied.items():
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = name
    model.graph.output.extend(onnx.ValueInfoProto(name=each.name) for each in model.graph.initializer)
    providers = None if options.has_providers() else ["CPUExecutionProvider"]
    return engine.session_class()(model.SerializeToString(), options, providers, enable_fallback=False)


@contextmanager
def _quietened(options: Any) -> Iterator[Any]:
    """The options cannot be copied, so they are changed and then put back."""
    with _probing:
        before = {name: getattr(options, name) for name in _WHILE_PROBING}
        try:
            for name, value in _WHILE_PROBING.items():
                setattr(options, name, value)
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)
