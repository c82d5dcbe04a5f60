"""What one source knows of a GPU, in a form that can be compared with another's."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

APPLE, INTEL, NVIDIA = 0x106B, 0x8086, 0x10DE


@dataclass(frozen=True)
class Card:
    vendor: int
    product: int = 0
    """The PCI device id, or 0 if it is unknown."""
    name: str = ""
    marks: frozenset[str] = frozenset()
    """What tells it from an identical card, as `marks_of` writes them."""
    memory: int | None = None
    driver: str = ""
    integrated: bool | None = None

    @property
    def order(self) -> list[str]:
        """Sorts by address. A LUID is left out, since it changes whenever Windows starts."""
        return sorted(mark for mark in self.marks if not mark.startswith("luid:"))

    def may_be(self, other: Card) -> bool:
        """Whether nothing that both know tells them apart, given that they share no mark."""
        return (
            (self.product == other.product or 0 in (self.product, other.product))
            and (self.integrated == other.integrated or None in (self.integrated, other.integrated))
            # Drivers of different interfaces may each make up a UUID of their own.
            and not ({mark[:4] for mark in self.marks} & {mark[:4] for mark in other.marks}) - {"uuid"}
        )

    def merged(self, surer: Card) -> Card:
        """Two descriptions of one card. They differ a little on memory, and a lot only for a slice."""
        is_slice = self.memory and surer.memory and self.memory < 0.9 * surer.memory
        return dataclasses.replace(
            surer,
            name=self.name or surer.name,
            marks=self.marks | surer.marks,
            memory=self.memory if is_slice else surer.memory or self.memory,
            driver=self.driver or surer.driver,
            integrated=self.integrated if surer.integrated is None else surer.integrated,
        )


def marks_of(address: str = "", uuid: bytes = b"", luid: int = 0) -> frozenset[str]:
    """`address` is a PCI address, as in 0000:65:00.0. What is empty or zero is unknown."""
    marks = set()
    if address:
        domain, bus, slot = (int(part, 16) for part in address.partition(".")[0].split(":"))
        if domain or bus or slot:
            marks.add(f"pci:{domain:04x}:{bus:02x}:{slot:02x}")
    if any(uuid):
        marks.add(f"uuid:{uuid.hex()}")
    if luid:
        marks.add(f"luid:{luid}")
    return frozenset(marks)
