"""Compiles a subgraph for an execution provider, with the vendor's own cache where it has one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from trivium.graph.errors import TriviumError, UnsupportedError
from trivium.graph.model import Model
from trivium.providers import registry
from trivium.providers.interface import HOST, Device, Effort, Executable, HostExecutable, Settings, Store
from trivium.providers.isolation import trials
from trivium.providers.isolation.proxy import IsolatedProvider
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators.folders import Folder
from trivium.providers.onnxruntime.accelerators.opening import assignment, open_job
from trivium.providers.onnxruntime.accelerators.placement import strays
from trivium.providers.onnxruntime.accelerators.resident import ResidentExecutable
from trivium.providers.onnxruntime.accelerators.vendors import QNN, WEBGPU, Job, name_of, vendor_of
from trivium.providers.onnxruntime.accelerators.webgpu_faults import EmptySumGuard
from trivium.providers.onnxruntime.exactness import with_exact_forms
from trivium.providers.onnxruntime.execution import host_executable, with_bridged_outputs
from trivium.providers.onnxruntime.options import INEXACT, as_requested
from trivium.providers.onnxruntime.turns import Turn, turn_for

logger = logging.getLogger(__name__)


def compile_accelerated(device: Device, model: Model, settings: Settings, effort: Effort) -> Executable:
    if device.emulated and name_of(device) == QNN and trials.has_children(device):
        # The simulator prints to standard output, and exports a libffi of its own that breaks wgpu's.
        return IsolatedProvider(registry.provider(device.provider)).compile(device, model, settings, effort)
    settings = as_requested(settings, model.session_options)
    if name_of(device) == WEBGPU and INEXACT not in settings.options:
        model = with_exact_forms(model, on_webgpu=True)
    bridged = with_bridged_outputs(model) if device.space == HOST else model
    folder = Folder(device, settings) if vendor_of(name_of(device)).caches else None
    turn, guard = turn_for(device), EmptySumGuard(model) if name_of(device) == WEBGPU else None
    with turn:
        session = _open(Job(device, bridged, settings, folder and folder.path), folder, effort)
        remember = folder.remember if folder else _forget
        if device.space == HOST:
            executable = _OneAtATime(host_executable(device, model, bridged, session), turn, remember, guard)
        else:
            executable = ResidentExecutable(device, model, session, turn, remember, guard)
        del session
    if effort.store is not None and effort.key:
        executable.remember(effort.store, effort.key)
    return executable


def _open(job: Job, folder: Folder | None, effort: Effort) -> Any:
    if folder and effort.store is not None and effort.key and folder.restore(effort.store, effort.key):
        try:
            return _open_checked(job)
        except UnsupportedError as error:
            logger.debug("compiling afresh, since a stored compile does not load: %s", error)
            folder.clear()
    return _open_checked(job)


def _open_checked(job: Job) -> Any:
    try:
        session = open_job(job)
        left = strays(job.model, assignment(session)[0])
    except TriviumError:
        raise
    except Exception as error:
        raise engine.translate(error, job.device.id, running=False) from error
    if left:
        del session  # The error would keep it beyond the turn.
        more = f" and {len(left) - 1} more" if left[1:] else ""
        raise UnsupportedError(
            f"{job.device.id} would leave {left[0]}{more} to the CPU, and that fallback is off. "
            "Allow another device."
        )
    return session


def _forget(store: Store, key: str) -> None:
    """For a provider with nothing to keep."""


class _OneAtATime(HostExecutable):
    """DirectML and WebGPU, among others, do not allow two runs of a session at once."""

    def __init__(
        self,
        executable: HostExecutable,
        turn: Turn,
        remember: Callable[[Store, str], None],
        guard: EmptySumGuard | None,
    ) -> None:
        self._holder, self._turn, self._remember, self._guard = [executable], turn, remember, guard

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._guard:
            self._guard.check([getattr(each, "shape", ()) for each in inputs])
        with self._turn:
            return self._holder[0].run(inputs)

    def remember(self, store: Store, key: str) -> None:
        with self._turn:
            self._remember(store, key)

    def __del__(self) -> None:
        self._turn.discard(self._holder)
