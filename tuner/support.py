"""Where each operation may go: what devices refuse, what they were barred from, and the caller's wishes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.graph.model import Model, Operation
from trivium.graph.passes import rewrite
from trivium.graph.passes.sensitivity import ahead_of_steps, is_step
from trivium.graph.passes.shapes import shape_arithmetic
from trivium.partitioner.plan import Plan
from trivium.providers import registry
from trivium.providers.interface import HOST, Device, Precision
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import policy
from trivium.tuner.inventory import Inventory, matches
from trivium.tuner.pins import pin_for
from trivium.tuner.reasons import Caution, Option, Wish

_MOST_LISTED = 8


@dataclass(frozen=True)
class Choices:
    """Device ids by operation."""

    possible: Mapping[str, tuple[str, ...]]
    favoured: Mapping[str, tuple[str, ...]]
    """Those of `possible` that the caller prefers, or all of them."""
    wishes: Mapping[str, Wish]
    """The option that narrowed an operation's choice, where one did."""
    unhonoured: str = ""
    """Why `prefer` is set aside, if it is."""


class Support:
    def __init__(
        self,
        devices: Sequence[Device],
        inventory: Inventory | None = None,
        pin: Mapping[str, str] | None = None,
        tolerance: float = 0.0,
        known: Mapping[str, Mapping[str, str]] | None = None,
        *,
        failing_over: bool = False,
    ) -> None:
        """`known` holds refusals from a profile, by device id, which stand whatever a provider says here."""
        self.devices = tuple(devices)
        self._inventory, self._pin, self._tolerance = inventory, pin or {}, tolerance
        self._failing_over = failing_over
        self._barred = {device: dict(reasons) for device, reasons in (known or {}).items()}
        self.faults: dict[str, list[str]] = {}
        """By device id, the operations that it accepted and then failed on."""
        self._answers: dict[tuple[SpecialisedModel, str], dict[str, str]] = {}
        self._steps: dict[SpecialisedModel, dict[str, str]] = {}
        self.lost: dict[str, str] = {}
        """What went wrong with each device that failed as a whole, by its id."""

    def refusals(
        self, specialised: SpecialisedModel, device: Device, precision: Precision | None = None
    ) -> dict[str, str]:
        """At the device's usual precision, unless another is given."""
        if device.id in self.lost:
            return dict.fromkeys(specialised.model.by_name, f"the device failed: {self.lost[device.id]}")
        barred = self._barred.get(device.id, {})
        return (
            self._too_fine(specialised, precision or device.precisions[0])
            | {n: r for n, r in barred.items() if n in specialised.model.by_name}
            | self._answer(specialised, device)
        )

    def is_firm(self, specialised: SpecialisedModel, device: Device, name: str, reason: str) -> bool:
        """Whether a refusal stands even if the caller insists on the device. That of a step gives way."""
        return reason != self._too_fine(specialised, device.precisions[0]).get(name)

    def caution(self, specialised: SpecialisedModel, plan: Plan) -> dict[Caution, str]:
        """The warning for a plan in which the caller has put a step into 16 bits, if this is one."""
        for subgraph in plan.subgraphs:
            too_fine = self._too_fine(
                specialised, subgraph.settings.precision or subgraph.device.precisions[0]
            )
            if reason := next((too_fine[name] for name in subgraph.operations if name in too_fine), None):
                message = (
                    f"Trivium runs a step on {subgraph.device.label}, as devices=, pin= or plan= demands, "
                    f"but {reason}. To keep it in 32 bits, name the device with prefer= instead."
                )
                return {Caution.COARSE_STEP: message}
        return {}

    def asked(self, specialised: SpecialisedModel) -> dict[str, dict[str, str]]:
        """The refusals of each device that was asked, by its id."""
        return {
            d.id: self.refusals(specialised, d) for d in self.devices if (specialised, d.id) in self._answers
        }

    def bar(self, device: Device, operations: Iterable[str], reason: str) -> None:
        reasons = dict.fromkeys(operations, reason)
        self._barred.setdefault(device.id, {}).update(reasons)
        self.faults.setdefault(device.id, []).extend(reasons)

    def lose(self, device: Device, reason: str) -> None:
        self.lost[device.id] = reason

    def covers(self, specialised: SpecialisedModel) -> bool:
        """Whether every operation has a device that takes it."""
        left = set(specialised.model.by_name)
        for device in self.devices:
            left = left and left & self.refusals(specialised, device).keys()
        return not left

    def choices(self, specialised: SpecialisedModel) -> Choices:
        """Raises `UnsupportedError` where an operation has nowhere to go."""
        refusals: dict[str, dict[str, str]] = {}

        def able(name: str, devices: Iterable[Device]) -> tuple[str, ...]:
            """The last resort, which is slow even to import, is asked only when no other device can."""
            for group in (False, True):
                asked = [device for device in devices if (device.role == "last-resort") == group]
                for device in asked:
                    if device.id not in refusals:
                        refusals[device.id] = self.refusals(specialised, device)
                if found := tuple(device.id for device in asked if name not in refusals[device.id]):
                    return found
            return ()

        tiers = self._inventory.preferences() if self._inventory else []
        tiers = [(wish, [d for d in devices if d in self.devices]) for wish, devices in tiers]
        pinned = self._pinned_devices()
        arithmetic, unhonoured = shape_arithmetic(specialised.model), ""
        if tiers and tiers[0][0].option is Option.PREFER:
            unhonoured = self._why_unhonoured(specialised, tiers[0][1], arithmetic)
            tiers = tiers[1:] if unhonoured else tiers
        exact = [
            d
            for d in self.devices
            if d.precisions[0] == "f32" or self._tolerance >= policy.LEAST_HALF_TOLERANCE
        ]
        possible, favoured, wishes, stuck = {}, {}, {}, []
        for name in specialised.model.by_name:
            pattern = pin_for(specialised.origin(name), self._pin) if pinned else None
            if pattern in pinned:
                assert pattern is not None
                wishes[name] = Wish(Option.PIN, pattern)
                devices = pinned[pattern]
                possible[name] = favoured[name] = able(name, devices)
            else:
                devices = self.devices
                # Where shapes are open, a device that takes only static ones has no use for their arithmetic.
                usable = [d for d in devices if d.takes_open_shapes] if name in arithmetic else devices
                possible[name] = favoured[name] = able(name, [d for d in exact if d in usable]) or able(
                    name, devices
                )
                for wish, tier in tiers:
                    if found := able(name, [d for d in tier if d in usable]):
                        wishes[name], favoured[name] = wish, found
                        possible[name] = tuple(dict.fromkeys((*found, *possible[name])))
                        break
            if not possible[name]:
                possible[name] = favoured[name] = tuple(
                    d.id for d in devices if not self.is_firm(specialised, d, name, refusals[d.id][name])
                )
            if not possible[name]:
                stuck.append((name, {device.label: refusals[device.id][name] for device in devices}))
        if stuck:
            raise (DeviceError if self.lost else UnsupportedError)(_explain_stuck(specialised, stuck, wishes))
        return Choices(possible, favoured, wishes, "" if self._failing_over else unhonoured)

    def better_forms(self, specialised: SpecialisedModel, devices: Sequence[Device]) -> SpecialisedModel:
        """The model with each operation that a device refuses in an equivalent form that it runs."""
        model, chosen = specialised.model, {}
        may_insist = self._pin or all(device.precisions[0] != "f32" for device in self.devices)
        for device in devices:
            too_fine = {} if may_insist else self._too_fine(specialised, device.precisions[0])
            for name in self._answer(specialised, device).keys() - chosen.keys() - too_fine.keys():
                forms = rewrite.equivalent_forms(model, model.by_name[name])
                if form := next((form for form in forms if not self._ask(device, form.model)), None):
                    chosen[name] = form.name
        return specialised.rewritten(dict(sorted(chosen.items())))

    def _why_unhonoured(
        self, specialised: SpecialisedModel, preferred: Sequence[Device], arithmetic: Collection[str]
    ) -> str:
        """A device that lacks most of the products and convolutions would only add transfers."""
        if not preferred:
            return "it matches no device here"
        answers = [self.refusals(specialised, device) for device in preferred]
        refused = [
            name for name in answers[0] if name not in arithmetic and all(name in each for each in answers)
        ]
        if not refused:
            return ""
        from trivium.profiles.operators import all_work
        from trivium.profiles.profile import ARITHMETIC_CLASSES

        counted = all_work(specialised.sized)
        work = {
            name: each.arithmetic
            for name, each in counted.items()
            if each.operator_class in ARITHMETIC_CLASSES
        }
        share = sum(work.get(name, 0) for name in refused) / max(sum(work.values()), 1)
        is_static = all(specialised.source.types[name].is_static for name in specialised.source.inputs)
        is_tolerable = share <= policy.MOST_REFUSED or (
            is_static and sum(work.values()) < policy.TOY_ARITHMETIC
        )
        if is_tolerable and len(refused) + len(arithmetic) < len(specialised.model.by_name):
            return ""
        heaviest = specialised.model.by_name[max(refused, key=lambda name: work.get(name, 0))]
        return (
            f"{preferred[0].label} refuses {share or 1:.0%} of the arithmetic, such as "
            f"{heaviest.name!r} ({heaviest.op_type}): {answers[0][heaviest.name].rstrip('.')}"
        )

    def _too_fine(self, specialised: SpecialisedModel, precision: Precision) -> dict[str, str]:
        """What no device should compute at this precision."""
        if precision == "f32":
            return {}
        if specialised not in self._steps:
            self._steps[specialised] = _step_refusals(specialised)
        return self._steps[specialised]

    def _answer(self, specialised: SpecialisedModel, device: Device) -> dict[str, str]:
        if (specialised, device.id) not in self._answers:
            self._answers[specialised, device.id] = self._ask(device, specialised.model)
        return self._answers[specialised, device.id]

    def _ask(self, device: Device, model: Model) -> dict[str, str]:
        """A driver that crashes on a question is asked no more."""
        if device.id not in self.lost:
            try:
                return _ask(device, model)
            except DeviceError as error:
                self.lose(device, str(error))
        return dict.fromkeys(model.by_name, f"the device failed: {self.lost[device.id]}")

    def _pinned_devices(self) -> dict[str, list[Device]]:
        """By pattern. During a failover, a pin to devices that are out of use gives way."""
        usable = [d for d in self.devices if not (self._failing_over and d.id in self.lost)]
        pinned = {}
        for pattern, selector in self._pin.items():
            assert self._inventory is not None
            if not any(matches(selector, device) for device in self._inventory.allowed):
                raise DeviceError(self._inventory.absence(f"pin {pattern!r}: {selector!r}", [selector]))
            if devices := [device for device in usable if matches(selector, device)]:
                pinned[pattern] = devices
        return pinned


def _ask(device: Device, model: Model) -> dict[str, str]:
    if device.provider not in registry.provider_names():
        return dict.fromkeys(model.by_name, f"the provider {device.provider!r} is not installed")
    refusals = dict(registry.provider(device.provider).support(device, model))
    # Without the shape arithmetic, each of its results would cut the plan and be copied to the device.
    if not device.takes_open_shapes or (
        device.space != HOST and not shape_arithmetic(model).isdisjoint(refusals)
    ):
        for operation in model.operations:
            for name in (*operation.reads, *operation.writes):
                if not model.types[name].is_static:
                    refusals.setdefault(operation.name, f"{name!r} has no static shape: {model.types[name]}")
    return refusals


def _step_refusals(specialised: SpecialisedModel) -> dict[str, str]:
    def counts(step: Operation) -> bool:
        """A form of a continuous operator may compare, to choose between branches that meet."""
        origin = specialised.origin(step.name)
        return origin.name not in specialised.rewrites or is_step(specialised.source, origin)

    return {
        name: f"in 16 bits, a value could land on the other side of a step of {step.op_type} {step.name!r}"
        for name, step in ahead_of_steps(specialised.model, counts).items()
    }


def _explain_stuck(
    specialised: SpecialisedModel,
    stuck: Collection[tuple[str, Mapping[str, str]]],
    wishes: Mapping[str, Wish],
) -> str:
    lines = [f"no allowed device can run {len(stuck)} of the model's operations:"]
    for name, reasons in list(stuck)[:_MOST_LISTED]:
        wish = f", {wishes[name]}" if name in wishes else ""
        causes = "; ".join(f"{device}: {reason}" for device, reason in reasons.items())
        lines.append(f"  {name} ({specialised.model.by_name[name].op_type}{wish}): {causes}")
    if len(stuck) > _MOST_LISTED:
        lines.append(f"  and {len(stuck) - _MOST_LISTED} more.")
    lines.append("If devices= or pin rules out a device that could, use prefer=, which falls back.")
    return "\n".join(lines)
