"""Opens a session on one accelerator, and tells which nodes onnxruntime gave to it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from trivium.providers.forks import abandon_in_children
from trivium.providers.native_output import captured_stderr
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators import plug_ins
from trivium.providers.onnxruntime.accelerators.vendors import DIRECTML, QNN, WEBGPU, Job, name_of, vendor_of
from trivium.providers.onnxruntime.exactness import LAYER_NORM_FUSIONS
from trivium.providers.onnxruntime.options import INEXACT, session_options, unwanted_rewrites
from trivium.providers.onnxruntime.session import open_session

_CONTEXT_FILE = "context.onnx"


def open_job(job: Job) -> Any:
    """Raises the engine's exceptions. Open, run and free the session only while holding its turn."""
    device, name = job.device, name_of(job.device)
    options = session_options(device, job.settings)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if name == DIRECTML:
        options.enable_mem_pattern = False
    abandon_in_children(engine.load())
    providers = _attach(job, options)
    unwanted = unwanted_rewrites(job.settings)
    if name == WEBGPU and INEXACT not in job.settings.options:
        # Its fused kernel loses accuracy on rows with a large mean.
        unwanted += LAYER_NORM_FUSIONS
    # Dawn and Qualcomm's simulator print as they start.
    with captured_stderr() if device.emulated else nullcontext():
        if compiled := _compiled_context(job, options):
            session = engine.session_class()(compiled, options, providers, enable_fallback=False)
        else:
            session = open_session(job.model, options, unwanted, providers)
    if name not in session.get_providers():
        raise RuntimeError(f"{name} did not start; its libraries or its driver may be missing")
    return session


def assignment(session: Any) -> tuple[dict[str, str], set[str]]:
    """The operator of each node that stays on the CPU, by its name; and the names of the others."""
    on_cpu: dict[str, str] = {}
    taken: set[str] = set()
    for part in session.get_provider_graph_assignment_info():
        nodes = {node.name: node.op_type for node in part.get_nodes()}
        if part.ep_name == "CPUExecutionProvider":
            on_cpu |= nodes
        else:
            taken |= nodes.keys()
    return on_cpu, taken


def _attach(job: Job, options: Any) -> list[Any] | None:
    """Point the session's options at the device, and return its `providers` argument."""
    place, name = dict(job.device.capabilities), name_of(job.device)
    vendor = vendor_of(name)
    if name == WEBGPU and job.device.emulated:
        plug_ins.admit_software_adapter(name)
    entries = plug_ins.entries(name)
    if "index" in place:
        entries = entries[int(place["index"]) :]
    elif name in plug_ins.installed():
        entries = [x for x in entries if x.ep_options.get("device_id", "0") == place.get("device_id", "0")]
    elif name in engine.load().get_available_providers():
        vendor.preload()
        card = {"device_id": place["device_id"]} if "device_id" in place else {}
        names = filter(None, (name, vendor.backed_by))
        return [(each, vendor_of(each).options(job) | card) for each in names]
    if not entries:
        raise RuntimeError(f"{name} is not on this machine")
    vendor.preload()
    options.add_provider_for_devices(entries[:1], vendor.options(job))
    return None


def _compiled_context(job: Job, options: Any) -> bytes | None:
    """QNN's cache is a model in which one node holds the binary. Finds that, or has it written."""
    if name_of(job.device) != QNN or job.folder is None:
        return None
    path = job.folder / _CONTEXT_FILE
    if path.exists():
        return path.read_bytes()
    for key, value in (("enable", "1"), ("embed_mode", "1"), ("file_path", str(path))):
        options.add_session_config_entry(f"ep.context_{key}", value)
    return None
