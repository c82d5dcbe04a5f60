"""Computes the answers that plans are checked against."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence

from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.graph.model import Model
from trivium.graph.passes.extract import extract
from trivium.partitioner.assemble import assemble
from trivium.partitioner.plan import Subgraph
from trivium.providers.interface import Device, Settings
from trivium.providers.onnxruntime.options import AS_WRITTEN
from trivium.providers.shortcutting import Options
from trivium.runtime.compiler import CompileFailure, Compiler
from trivium.runtime.heap import return_memory
from trivium.runtime.plans import Group, arrange, skeleton
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner.inventory import Inventory
from trivium.tuner.samples import Feed
from trivium.tuner.segments import split
from trivium.tuner.support import Support
from trivium.tuner.verify.faults import uncompilable

_HEAVY_BYTES = 64 << 20
_PIECE_BYTES = 512 << 20
"""While it loads, an engine holds weights about three times over."""


class Reference:
    """The model as written, on the reference device with its optimiser off.

    What that device cannot run goes to the last resort, and then to any allowed device.
    """

    def __init__(
        self,
        inventory: Inventory,
        compiler: Compiler,
        settings: Settings,
        options: Options = AS_WRITTEN.options,
    ) -> None:
        """`options` are for the reference device alone."""
        self._inventory, self._compiler, self._settings = inventory, compiler, settings
        # A memory pattern would be a second allocation, beside that of the first run.
        self._own_settings = dataclasses.replace(settings, options=(*options, ("pattern", "off")))
        self.unchecked: set[str] = set()
        """Operations that neither the reference nor the last resort runs, so nothing can check them."""

    def optimised(self) -> Reference:
        """The same devices with onnxruntime's optimiser on, which is then a peer and not the truth."""
        return Reference(self._inventory, self._compiler, self._settings, ())

    def evaluate(self, model: Model, feeds: Sequence[Feed]) -> list[Feed]:
        """Each feed with the model's outputs added. A large model is run a piece at a time."""
        pieces, count = [model], math.ceil(model.weight_bytes / _PIECE_BYTES)
        if count > 2:
            weights = {
                operation.name: sum(
                    model.constants[n].nbytes for n in operation.reads if n in model.constants
                )
                for operation in model.operations
            }
            pieces = [
                extract(model, names)
                for names in split(SpecialisedModel(model, model, {}), list(weights), count, weights)
            ]
        values = [{**model.constants, **feed} for feed in feeds]
        for piece in pieces:
            program = self.program(piece)
            for known in values:
                # An engine's own array would keep all of that engine's working memory alive.
                results = map(copy.copy, program.run([known[name] for name in piece.inputs]))
                known.update(zip(piece.outputs, results, strict=True))
            del program
            if piece.weight_bytes > _HEAVY_BYTES:
                return_memory(piece)
        return [
            {**feed, **{name: known[name] for name in model.outputs}}
            for feed, known in zip(feeds, values, strict=True)
        ]

    def program(self, model: Model) -> Program:
        specialised, support = SpecialisedModel(model, model, {}), Support(())
        while True:
            placement = self._place(specialised, support)
            devices = list(dict.fromkeys(placement.values()))
            problem = skeleton(specialised, devices, {name: {d.id: 0.0} for name, d in placement.items()})
            plan = assemble(problem, {name: device.id for name, device in placement.items()})
            plan = arrange(problem, [self._group(each) for each in plan.subgraphs])
            try:
                return self._compiler.program(specialised, plan)
            except CompileFailure as failure:
                if failure.lost:
                    raise DeviceError(str(failure)) from failure
                for operations, reason in uncompilable(self._compiler, specialised, failure):
                    support.bar(failure.subgraph.device, operations, reason)

    def _group(self, subgraph: Subgraph) -> Group:
        settings = self._own_settings if subgraph.device.role == "reference" else self._settings
        return subgraph.device, settings, subgraph.operations

    def _place(self, specialised: SpecialisedModel, support: Support) -> dict[str, Device]:
        inventory, placement = self._inventory, {}
        waiting, causes = list(specialised.model.by_name), []
        ranks = (lambda: [inventory.reference], lambda: [inventory.last_resort], lambda: inventory.allowed)
        for device in filter(None, itertools.chain.from_iterable(rank() for rank in ranks)):
            refusals = support.refusals(specialised, device)
            taken = [name for name in waiting if name not in refusals]
            placement |= dict.fromkeys(taken, device)
            if device.role == "engine":
                self.unchecked.update(taken)
            if not (waiting := [name for name in waiting if name in refusals]):
                return placement
            causes.append((device, refusals))
        reasons = "; ".join(dict.fromkeys(f"{d.label}: {refusals[waiting[0]]}" for d, refusals in causes))
        raise UnsupportedError(f"no device can run {waiting[0]}: {reasons}")
