"""Model in, trusted plan out: from a saved plan, from the cache, or by searching."""

from __future__ import annotations

import dataclasses
import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.graph.fingerprint import fingerprint
from trivium.graph.model import Model
from trivium.graph.passes.fold import fold, shape_inputs
from trivium.partitioner import plan_file
from trivium.partitioner.plan import Plan
from trivium.profiles.machine import device_key, environment_key
from trivium.providers import registry
from trivium.providers.interface import HOST, Device, Store
from trivium.scheduler.frame import Residence
from trivium.tuner import recall, saved
from trivium.tuner.accuracy import tolerance_for
from trivium.tuner.budget import Budget
from trivium.tuner.compiler import Compiler
from trivium.tuner.evidence import Deployment, Evidence, Outcome
from trivium.tuner.footprint import check_capacity, check_growth
from trivium.tuner.heap import return_memory
from trivium.tuner.instance import Instance, Shapes, folded_for
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions
from trivium.tuner.pins import check_pins
from trivium.tuner.planning import Planning, Terms, describe_verification, is_tiny, stays_put
from trivium.tuner.reference import Reference
from trivium.tuner.samples import Feed
from trivium.tuner.verifier import Verifier

logger = logging.getLogger(__name__)

_FEW_OPERATIONS = 100
"""With more, looking in the cache is quicker than finding out whether the graph is tiny."""


@dataclass(frozen=True)
class Order:
    """What one plan is wanted for."""

    feeds: Sequence[Feed]
    """Inputs to time on (the first) and to check on."""
    fixed: bool
    """Whether the plan is for the first feed's shapes alone."""
    chosen: bool = False
    """Whether the caller chose the feeds as samples, so that even a remembered plan must pass on them."""
    avoid: frozenset[str] = frozenset()
    input_homes: Mapping[str, Device] = field(default_factory=dict)
    """A device in whose memory an input lives, for each that is not on the host."""
    output_homes: Mapping[str, Device] = field(default_factory=dict)
    verifier: Verifier | None = None
    """For orders on the same feeds to share, so that the reference runs once."""

    @property
    def homes(self) -> list[Device]:
        return list(dict.fromkeys((*self.input_homes.values(), *self.output_homes.values())))


class Tuner:
    """Makes the plans of one model."""

    def __init__(self, source: Model, inventory: Inventory, options: CompileOptions, store: Store) -> None:
        check_pins(source, options.pin)
        if options.plan is not None:
            saved.check_model(options.plan, source)
        self.source = source
        self.general = fold(source)
        check_growth(self.general)
        self.terms = Terms(inventory, options, tolerance_for(source, inventory.options, options), store)
        self.shape_inputs = shape_inputs(self.general)
        self.open_inputs = tuple(
            name
            for name in source.inputs
            if source.types[name].container is None and not source.types[name].is_static
        )

    @property
    def is_open(self) -> bool:
        """Whether shapes can differ between calls."""
        return bool(self.open_inputs or self.shape_inputs)

    def instance(self, order: Order) -> Instance:
        sizes, values, residence = self._particulars(order)
        return dataclasses.replace(self.form(sizes, values if order.fixed else None), residence=residence)

    def form(self, sizes: Shapes, values: Mapping[str, np.ndarray] | None) -> Instance:
        """The model for exactly these sizes and values or, without `values`, for any."""
        if values is None or not self.is_open:
            return Instance(self.source, self.general, sizes)
        shapes = {name: sizes[name] for name in self.open_inputs if name not in values}
        model = fold(self.general, shapes, values) if values else folded_for(self.general, sizes)
        return Instance(self.source, model, sizes, True, values)

    def deploy(self, order: Order, budget: Budget, incumbent: Deployment | None = None) -> Deployment:
        """The best plan for the order. `incumbent` is a plan for open shapes, which it must beat."""
        if self.fits_saved_plan(order):
            return self._install(order, *self._restore(self.instance(order), order.homes), verify=True)
        key = self.key(order)
        record = None if key is None else recall.read(self.terms.store, key)
        if record is not None and record.budget >= min(budget.seconds, self.terms.options.budget):
            if record.plan is None and incumbent is not None:
                return incumbent
            if deployment := self._revive(order, key, record):
                return deployment
        if incumbent is not None and not self.gains_from_fixing(order):
            if key is not None:
                # Finding that out took a fold and every engine's import, which the next process is spared.
                evidence = Evidence(origin="fixed shapes gain nothing", tolerance=self.terms.tolerance)
                recall.write(self.terms.store, key, recall.Record(None, evidence, sys.float_info.max, ""))
            return incumbent
        return self._search(order, self.instance(order), budget, incumbent, key)

    def gains_from_fixing(self, order: Order) -> bool:
        """Not where some shapes depend on data anyway, unless a static part could go to an accelerator."""
        model = self.instance(order).model
        static = all(model.types[name].is_static for name in model.producers)
        return static or any(device.space != HOST for device in self.terms.inventory.allowed)

    def remembered(self, order: Order) -> recall.Record | None:
        """The cache's entry for the order, if it was tuned with at least this budget."""
        key = self.key(order)
        record = None if key is None else recall.read(self.terms.store, key)
        return record if record is not None and record.budget >= self.terms.options.budget else None

    def rebuild(self, deployment: Deployment, homes: Sequence[Device] = ()) -> Deployment:
        """The same plan compiled afresh."""
        program = Compiler(self.terms.store, homes).program(deployment.instance, deployment.program.plan)
        return dataclasses.replace(deployment, program=program)

    def fits_saved_plan(self, order: Order) -> bool:
        plan, feed = self.terms.options.plan, order.feeds[0]
        if plan is None or any(subgraph.device in order.avoid for subgraph in plan.subgraphs):
            return False
        if plan.shapes is None or not self.is_open:
            return not (order.fixed and self.is_open)
        return (
            order.fixed
            and all(feed[name].shape == tuple(shape) for name, shape in plan.shapes.items() if name in feed)
            and all(np.array_equal(feed[name], value) for name, value in plan.values.items() if name in feed)
        )

    def restore(self) -> Outcome:
        """The caller's saved plan on this machine's devices, not yet compiled or verified."""
        plan = self.terms.options.plan
        assert plan is not None
        return Outcome(
            *self._restore(self.form(plan.shapes or {}, None if plan.shapes is None else plan.values), ())
        )

    def verifier(self, feeds: Sequence[Feed], compiler: Compiler) -> Verifier:
        reference = Reference(self.terms.inventory, compiler, self.terms.settings)
        return Verifier(self.source, feeds, self.terms.tolerance, reference, compiler)

    def _particulars(self, order: Order) -> tuple[Shapes, dict[str, np.ndarray], Residence]:
        """The sizes, the values that become constants, and where the other inputs and the outputs live."""
        feed = order.feeds[0]
        sizes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        values = {name: feed[name].copy() for name in self.shape_inputs} if order.fixed else {}
        residence = Residence(
            tuple((name, home.space) for name, home in order.input_homes.items() if name not in values),
            tuple((name, home.space) for name, home in order.output_homes.items()),
        )
        return sizes, values, residence

    def _search(
        self, order: Order, instance: Instance, budget: Budget, incumbent: Deployment | None, key: str | None
    ) -> Deployment:
        check_capacity(instance.sized)
        budget.announce("asking each device what it runs")
        planning = Planning(self.terms, instance, order.homes, order.avoid)
        compiler = Compiler(self.terms.store, order.homes)
        verifier = order.verifier or self.verifier(order.feeds, compiler)
        deployment, lifetime = planning.search(compiler, verifier, budget, incumbent)
        if key is not None and lifetime > 0:
            text = None if deployment is incumbent else plan_file.dumps(deployment.outcome.saved())
            seconds = min(self.terms.options.budget, sys.float_info.max) if budget.seconds else 0.0
            expires = time.time() + lifetime if math.isfinite(lifetime) else None
            record = recall.Record(text, deployment.evidence, seconds, recall.digest(order.feeds), expires)
            recall.write(self.terms.store, key, record)
            if deployment is not incumbent:
                compiler.remember(deployment.program)
        if not planning.is_tiny:
            del planning, compiler
            return_memory(self.source)
        return deployment

    def _revive(self, order: Order, key: str | None, record: recall.Record) -> Deployment | None:
        if record.plan is None or key is None:
            return None
        instance = self.instance(order)
        try:
            given = plan_file.loads(record.plan)
            present = [device for device in given.devices if registry.still_has(device)]
            instance, plan = saved.restore(given, instance, self.terms.inventory, order.homes, present)
            unseen = order.chosen and recall.digest(order.feeds) != record.samples
            deployment = self._install(order, instance, plan, record.evidence, verify=unseen)
        except (DataError, DeviceError, UnsupportedError) as error:
            logger.info("the cached plan no longer serves, so tuning starts again: %s", error)
            return None
        if unseen:
            record.samples = recall.digest(order.feeds)
            recall.write(self.terms.store, key, record)
        deployment.evidence.origin += ", and taken from the cache"
        return deployment

    def _restore(self, instance: Instance, homes: Sequence[Device]) -> tuple[Instance, Plan, Evidence]:
        given = self.terms.options.plan
        assert given is not None
        instance, plan = saved.restore(given, instance, self.terms.inventory, homes)
        planning = Planning(self.terms, instance, homes, only=[each.device for each in plan.subgraphs])
        saved.check_support(instance, plan, planning.support)
        evidence = planning.evidence(instance, f"a saved plan: {given.origin}")
        evidence.wishes = dict.fromkeys(plan.placement, "the saved plan")
        evidence.notes += saved.changes(given, plan)
        return instance, plan, evidence

    def _install(
        self, order: Order, instance: Instance, plan: Plan, evidence: Evidence, *, verify: bool
    ) -> Deployment:
        compiler = Compiler(self.terms.store, order.homes)
        program = compiler.program(instance, plan, keep=True)
        if verify:
            verifier = self.verifier(order.feeds, compiler)
            difference = verifier.check(instance, program, probe=False)
            if difference.error > self.terms.tolerance:
                raise UnsupportedError(
                    f"the plan is not within tolerance {self.terms.tolerance:g} here: {difference}. "
                    "`trivium verify` finds where; or loosen tolerance=, or tune again."
                )
            describe_verification(evidence, verifier, instance, difference.error)
            return_memory(self.source)
        return Deployment(instance, program, evidence)

    def key(self, order: Order, instance: Instance | None = None) -> str | None:
        """All that the best plan depends on, or `None` where it is not worth remembering.

        `instance` is the order's by default, and is then folded only if the model is small.
        """
        terms = self.terms
        inventory, options = terms.inventory, terms.options
        if order.avoid or options.profile or options.plan or self.source.custom_operators:
            return None
        small = len(self.general.operations) <= _FEW_OPERATIONS
        # In this order, since finding the reference imports its engine.
        if small and is_tiny(terms, instance or self.instance(order)) and stays_put(terms):
            return None
        machine = self._environment
        if machine is None or registry.has_registered():
            machine = [device_key(device, None) for device in inventory.allowed]
        if instance is None:
            fixed, (sizes, values, residence) = order.fixed and self.is_open, self._particulars(order)
        else:
            fixed, sizes, values = instance.fixed, instance.sizes, instance.values
            residence = instance.residence
        # A plan for open shapes that was tuned on a first call serves first calls of any other shape.
        sizes = sizes if fixed or order.chosen else None
        listed = {name: value.tolist() for name, value in values.items()}
        asked = terms.tolerance, options.tolerance, dict(options.pin), inventory.options
        return repr((fingerprint(self.source), machine, asked, fixed, sizes, listed, residence))

    @cached_property
    def _environment(self) -> str | None:
        return environment_key()
