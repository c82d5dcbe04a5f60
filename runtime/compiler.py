"""Compiles a plan's subgraphs into a program, trying each accelerator's compiler in a child first."""

from __future__ import annotations

import dataclasses
import math
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import msgspec
import xxhash

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.graph.fingerprint import fingerprint
from trivium.graph.model import Model
from trivium.graph.onnx.export import to_proto
from trivium.graph.passes.extract import extract
from trivium.graph.weights import check_unchanged, release_pages
from trivium.partitioner.check import check_plan
from trivium.partitioner.plan import Plan, Subgraph
from trivium.profiles.machine import device_key
from trivium.providers import registry
from trivium.providers.interface import HOST, Device, Effort, Executable, Settings, Store
from trivium.providers.processor import saturates_bytes
from trivium.runtime import forks
from trivium.runtime.exhaustion import out_of_memory
from trivium.runtime.plans import skeleton
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel
from trivium.runtime.state import Phase


class CompileFailure(UnsupportedError):
    """A device claimed a subgraph and then could not compile it."""

    def __init__(self, subgraph: Subgraph, reason: str, *, lost: bool = False) -> None:
        first, last = subgraph.operations[0], subgraph.operations[-1]
        span = first if first == last else f"{first} to {last}"
        super().__init__(f"{subgraph.device.label} could not compile {span}: {reason}")
        self.subgraph, self.reason = subgraph, reason
        self.lost = lost
        """Whether the device itself is at fault, and not these operations."""


class Compiler:
    """Programs that are alive at the same time share the subgraphs that they have in common."""

    def __init__(self, store: Store, homes: Sequence[Device] = (), phase: Phase | None = None) -> None:
        """`homes` own the memory spaces where resident inputs and outputs live."""
        self._store, self._homes, self._phase = store, homes, phase
        self._compiled = phase.executables if phase else weakref.WeakValueDictionary[object, Executable]()
        self.retry_at = math.inf
        """The earliest `time.time()` at which a compile that failed here may be worth another try."""

    def program(
        self, specialised: SpecialisedModel, plan: Plan, seconds: float = 0.0, *, keep: bool = False
    ) -> Program:
        """`seconds` is for the providers' own tuning. With `keep`, they use and store compiled blobs."""
        placed = {name: {device.id: 0.0} for name, device in plan.placement.items()}
        check_plan(skeleton(specialised, self._devices(plan), placed), plan)
        share = seconds / max(1, len(plan.placement))
        executables = [
            self.executable(specialised.model, subgraph, share * len(subgraph.operations), keep=keep)
            for subgraph in plan.subgraphs
        ]
        return self.link(specialised, plan, executables)

    def link(self, specialised: SpecialisedModel, plan: Plan, executables: Sequence[Executable]) -> Program:
        spaces = {subgraph.device.space for subgraph in plan.subgraphs} | specialised.residence.spaces
        owners = {device.space: device for device in self._devices(plan) if device.space in spaces - {HOST}}
        try:
            memories = {space: registry.provider_of(d).memory(d) for space, d in owners.items()}
            if specialised.source.carried:
                from trivium.runtime.stateful import StatefulProgram

                handover = self._phase.handover if self._phase else {}
                return StatefulProgram(specialised, plan, executables, memories, handover)
            return Program(specialised.model, plan, executables, memories, specialised.residence)
        except DeviceError as error:
            culprit = next((each for each in plan.subgraphs if each.device.space != HOST), None)
            if culprit is None:
                raise
            raise CompileFailure(culprit, str(error), lost=True) from error

    def executable(
        self, model: Model, subgraph: Subgraph, seconds: float, *, keep: bool = False, tried: bool = False
    ) -> Executable:
        """With `tried`, the device has already run these operations, so no child need meet them first."""
        device, settings = subgraph.device, subgraph.settings
        identity = self._identity(model, subgraph)
        if (executable := self._compiled.get(identity)) is not None:
            return executable
        check_unchanged(model)
        piece = piece_of(model, subgraph)
        # An accelerator's compile is always kept, since its trial has just made the same one.
        effort = Effort(seconds, self._store, _key(piece, subgraph) if keep or device.kind != "cpu" else None)
        try:
            if settings.quantisation is not None:
                from trivium.graph.quantisation.rewrite import quantised

                form = {"saturates": _saturates(device), "rounds_results": device.kind == "npu"}
                piece = quantised(piece, settings.quantisation, signed=_gains_from_signs(device), **form)
                settings = dataclasses.replace(settings, quantisation=None)
            _dump(piece, device)
            forks.claim(device)
            if device.kind != "cpu" and not tried:
                self._try_in_child(subgraph, piece, settings, effort)
            executable = registry.provider_of(device).compile(device, piece, settings, effort)
        except CompileFailure:
            raise
        except (UnsupportedError, DeviceError, DataError) as error:
            raise CompileFailure(subgraph, str(error), lost=isinstance(error, DeviceError)) from error
        except MemoryError as error:
            raise CompileFailure(subgraph, str(out_of_memory(error)), lost=True) from error
        finally:
            release_pages(piece)
        self._compiled[identity] = executable
        return executable

    def remember(self, program: Program) -> None:
        """Let each engine store what would make the next process's compile of this program faster."""
        for subgraph, executable in zip(program.plan.subgraphs, program.executables, strict=True):
            executable.remember(self._store, _key(piece_of(program.model, subgraph), subgraph))

    def adopt(self, program: Program) -> None:
        """Use the program's subgraphs wherever a plan has the same ones."""
        for subgraph, executable in zip(program.plan.subgraphs, program.executables, strict=True):
            self._compiled.setdefault(self._identity(program.model, subgraph), executable)

    def _identity(self, model: Model, subgraph: Subgraph) -> object:
        # Phases have models of their own, so only the content tells that two subgraphs are alike.
        content = fingerprint(piece_of(model, subgraph)) if self._phase else model
        return content, subgraph.device, subgraph.settings, subgraph.operations, subgraph.outputs

    def _devices(self, plan: Plan) -> list[Device]:
        return list(dict.fromkeys((*self._homes, *(subgraph.device for subgraph in plan.subgraphs))))

    def _try_in_child(self, subgraph: Subgraph, piece: Model, settings: Settings, effort: Effort) -> None:
        from trivium.providers.isolation import trial_compile

        device = dataclasses.replace(subgraph.device, isolated=False)
        untuned = dataclasses.replace(effort, tuning_seconds=0.0)
        key = f"{device_key(device, None)} {effort.key}"
        if failure := trial_compile(device, piece, settings, untuned, verdict_key=key):
            self.retry_at = min(self.retry_at, failure.retry_at or math.inf)
            raise CompileFailure(subgraph, failure.reason, lost=failure.lost)


def piece_of(model: Model, subgraph: Subgraph) -> Model:
    return dataclasses.replace(extract(model, subgraph.operations, subgraph.outputs), inputs=subgraph.inputs)


def _key(piece: Model, subgraph: Subgraph) -> str:
    """Identifies what the provider is given."""
    recipe = subgraph.settings.quantisation
    if recipe is None:
        return fingerprint(piece)
    described = msgspec.json.encode((recipe, _saturates(subgraph.device)))
    return f"{fingerprint(piece)} {xxhash.xxh3_128_hexdigest(described)}"


def _gains_from_signs(device: Device) -> bool:
    """OpenVINO multiplies two computed values as integers only if they are signed.

    onnxruntime fails to move signed values past a Reshape, and without VNNI their products would saturate.
    """
    return device.provider == "openvino" and device.kind != "npu" and not _saturates(device)


def _saturates(device: Device) -> bool:
    return device.hardware == "cpu" and saturates_bytes()


def _dump(piece: Model, device: Device) -> None:
    if folder := os.environ.get("TRIVIUM_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        path = Path(folder, f"{device.id.replace(':', '-')}-{fingerprint(piece)[:12]}.onnx")
        too_large = piece.weight_bytes > 1 << 30
        proto = to_proto(piece, lambda name, array: too_large and array.nbytes > 1024)
        path.write_bytes(proto.SerializeToString())
