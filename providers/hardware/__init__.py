"""Gives each GPU and NPU one name, whichever engine sees it, and finds its memory and its driver."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Sequence
from dataclasses import dataclass

from trivium.providers.hardware import nvidia, vulkan
from trivium.providers.hardware.card import APPLE, NVIDIA, Card

__all__ = ["Card", "Identity", "identify_gpu", "name_npu", "nvidia_hardware"]


@dataclass(frozen=True)
class Identity:
    hardware: str
    """The vendor's and the product's PCI ids, and the card's place among identical ones: gpu-10de-2684-0."""
    card: Card
    """All that is known of it."""


def identify_gpu(seen: Card, twin: int = 0) -> Identity:
    """`seen` is what one engine says of a GPU. `twin` counts the identical ones that it listed before.

    That count is the last resort, for an engine that gives no address, UUID or LUID.
    """
    if seen.vendor == APPLE:
        driver = f"macOS {platform.mac_ver()[0]}".strip()
        return Identity("gpu-apple", _with_memory(dataclasses.replace(seen, integrated=True, driver=driver)))
    catalogue = _catalogue(seen.vendor)
    if seen.marks and not any(seen.marks & each.marks for each in catalogue):
        # Vulkan knows all the marks of a card, so it translates between those who each know one.
        for each in vulkan.cards():
            if seen.marks & each.marks:
                seen = seen.merged(each)
                catalogue = _catalogue(seen.vendor)
    known = next((each for each in catalogue if seen.marks & each.marks), None)
    if known is None:
        alike = [each for each in catalogue if each.may_be(seen)]
        known = alike[twin] if twin < len(alike) else None
    if known is None:
        twins = sum(each.product == seen.product for each in catalogue)
        return Identity(_name(seen, max(twin, twins)), _with_memory(seen))
    return Identity(_hardware(known, catalogue), _with_memory(seen.merged(known)))


def name_npu(vendor: int) -> str:
    """No machine has two NPUs of one vendor that an engine here would tell apart."""
    return "npu-apple" if vendor == APPLE else f"npu-{vendor:04x}"


def nvidia_hardware(identifier: str) -> str | None:
    """The card with this index or UUID, as in `nvidia-smi` and `CUDA_VISIBLE_DEVICES`."""
    mark = "uuid:" + identifier.removeprefix("GPU-").replace("-", "").lower()
    for index, card in enumerate(nvidia.cards()):
        if identifier == str(index) or any(len(mark) > 8 and each.startswith(mark) for each in card.marks):
            return _hardware(card, _catalogue(NVIDIA))
    return None


def _catalogue(vendor: int) -> list[Card]:
    """A vendor's cards by address, since no variable that masks or reorders an engine's list changes that."""
    # NVIDIA's own library also works in a container that was given no graphics driver.
    cards = (nvidia.cards() if vendor == NVIDIA else ()) or vulkan.cards()
    return sorted((each for each in cards if each.vendor == vendor), key=lambda each: each.order)


def _hardware(card: Card, catalogue: Sequence[Card]) -> str:
    twins = [each for each in catalogue if each.product == card.product]
    return _name(card, twins.index(card))


def _name(card: Card, place: int) -> str:
    return f"gpu-{card.vendor:04x}-{card.product:04x}-{place}"


def _with_memory(card: Card) -> Card:
    """An integrated GPU uses the system's memory, of which its driver may report only a reserved part."""
    if not card.integrated:
        return card
    import psutil

    return dataclasses.replace(card, memory=psutil.virtual_memory().total)
