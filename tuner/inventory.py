"""The devices that a context may use. Engines are imported only when an answer needs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from trivium.graph.errors import DataError, DeviceError
from trivium.providers import registry
from trivium.providers.interface import KINDS, Device
from trivium.tuner.options import ContextOptions
from trivium.tuner.reasons import Option, Wish


def matches(selector: str, device: Device) -> bool:
    return selector in (device.kind, device.provider, device.id)


def check_selector(option: str, selector: str) -> None:
    """Reject a name that could match no device on any machine."""
    providers = registry.provider_names()
    if selector not in KINDS and selector.partition(":")[0] not in providers:
        raise DataError(
            f"{option} names {selector!r}, which is not a kind ({', '.join(KINDS)}), a provider "
            f"({', '.join(providers)}) or a device id. `trivium devices` lists the ids."
        )


class Inventory:
    def __init__(self, options: ContextOptions, described: Sequence[Device] | None = None) -> None:
        """`described` stands for another machine's devices, to plan for but not to run on."""
        self.options = options
        self._described = described
        self._named = {*(options.devices or ()), options.prefer}
        for selector in options.devices or ():
            check_selector("devices", selector)
        if options.prefer is not None:
            check_selector("prefer", options.prefer)

    def naming(self, selectors: Iterable[str]) -> Inventory:
        """The same, with any device that is used only on request and whose id is among these."""
        if not (ids := {selector for selector in selectors if ":" in selector} - self._named):
            return self
        wider = Inventory(self.options, self._described)
        wider._named |= ids
        return wider

    @cached_property
    def allowed(self) -> tuple[Device, ...]:
        """In priority order."""
        selectors = self.options.devices
        providers = None
        if selectors is not None and not set(selectors) & set(KINDS):
            providers = {selector.partition(":")[0] for selector in selectors}
        allowed = tuple(device for device in self._present(providers) if self.allows(device))
        if not allowed:
            raise DeviceError(self.absence(f"devices={list(selectors or ())}", selectors or ()))
        return allowed

    @cached_property
    def reference(self) -> Device | None:
        """The device whose answers define what is right, whether or not it is allowed."""
        usual = registry.usual_reference() if self._described is None else None
        return usual or self._with_role("reference", registry.provider_names())

    @cached_property
    def leading(self) -> Device | None:
        """The accelerator whose id `devices` starts with. It serves until tuning finds something faster."""
        first = (self.options.devices or ("",))[0]
        device = self.find(first) if ":" in first and not first.endswith(":cpu") else None
        return device if device and device.kind != "cpu" and self.allows(device) else None

    @cached_property
    def last_resort(self) -> Device | None:
        return self._with_role("last-resort", reversed(list(registry.provider_names())))

    @property
    def is_discovered(self) -> bool:
        """Whether the engines of the allowed devices have been imported."""
        return "allowed" in vars(self)

    @property
    def has_preference(self) -> bool:
        options = self.options
        return bool(options.prefer or options.adopted or options.power_preference == "low-power")

    def allows(self, device: Device) -> bool:
        selectors = self.options.devices
        return (self.options.accelerated or device.kind == "cpu") and (
            selectors is None or any(matches(selector, device) for selector in selectors)
        )

    def preferences(self) -> list[tuple[Wish, list[Device]]]:
        """Groups of devices that get whatever they can run, first group first, each with its option."""
        options, tiers = self.options, []
        if options.prefer is not None:
            preferred = [device for device in self.allowed if matches(options.prefer, device)]
            tiers.append((Wish(Option.PREFER, options.prefer), preferred))
        if options.adopted is not None:
            tiers.append(
                (Wish(Option.OWN_DEVICE), [d for d in self.allowed if d.space == options.adopted.space])
            )
        if options.power_preference == "low-power":
            wish = Wish(Option.LOW_POWER)
            tiers.append((wish, [d for d in self.allowed if d.kind == "npu"]))
            tiers.append((wish, [d for d in self.allowed if d.kind == "gpu" and d.integrated]))
            tiers.append((wish, [d for d in self.allowed if d.kind == "cpu" and d.role != "last-resort"]))
        return tiers

    def find(self, device_id: str) -> Device | None:
        """One present device, importing only its own engine."""
        provider = device_id.partition(":")[0]
        present = self.naming([device_id])._present({provider})
        return next((device for device in present if device.id == device_id), None)

    def absence(self, subject: str, selectors: Iterable[str]) -> str:
        """Why nothing matches, and what to do about it."""
        selectors = tuple(selectors)
        present = self._present(None)
        if any(matches(selector, device) for selector in selectors for device in present):
            limit = "devices=" if self.options.accelerated else "accelerated=False"
            return f"{subject} matches only devices that {limit} rules out. Drop one of the two."
        listed = ", ".join(device.label for device in present) or "no device"
        if self._described is not None:
            return f"{subject} matches no device in the profile, which has {listed}."
        stand_in = "" if self.options.emulate else ", and emulate=True (--emulate) admits stand-ins"
        return (
            f"{subject} matches no device on this machine, which has {listed}. "
            f"`trivium devices` says what is missing and how to get it{stand_in}."
        )

    def _present(self, providers: set[str] | None) -> list[Device]:
        if self._described is not None:
            return [self._capped(d) for d in self._described if providers is None or d.provider in providers]
        adopted = self.options.adopted
        devices: list[Device] = []
        for name in registry.provider_names():
            if providers is not None and name not in providers:
                continue
            if adopted is not None and name == adopted.provider:
                devices.append(adopted)
            else:
                found = registry.discover(self.options.emulate, only=(name,))
                devices += [*found.devices, *(d for d in found.on_request if d.id in self._named)]
        return [self._isolated(self._capped(device)) for device in devices]

    def _capped(self, device: Device) -> Device:
        limit = self.options.memory_limit
        if limit is None or device.kind == "cpu":
            return device
        if isinstance(limit, float):
            return device if device.memory is None else replace(device, memory=int(limit * device.memory))
        return replace(device, memory=min(limit, device.memory or limit))

    def _isolated(self, device: Device) -> Device:
        """A child could not load a provider that was registered only in this process."""
        wanted = self.options.isolate and device.kind != "cpu" and registry.is_installed(device.provider)
        return replace(device, isolated=True) if wanted else device

    def _with_role(self, role: str, providers: Iterable[str]) -> Device | None:
        return next((d for name in providers for d in self._present({name}) if d.role == role), None)
