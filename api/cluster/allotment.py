"""Turns what Ray gave this process into a context: threads to match its CPUs, and one GPU of the node's."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from trivium.cluster.runtime import session
from trivium.context import Context
from trivium.graph.errors import DeviceError
from trivium.providers import hardware
from trivium.providers.interface import Device
from trivium.tuner.options import ContextOptions

RESERVE = "Reserve one with gpus=1, or with num_gpus=1 in Ray Data."


@dataclass(frozen=True)
class Allotment:
    cpus: float | None = None
    """`None` outside a worker of Ray."""
    gpus: tuple[str, ...] = ()
    """Ray's ids of the GPUs that are reserved for this process."""
    managed: bool = False
    """Whether Ray hands out this node's discrete GPUs, so that an unreserved one is somebody else's."""

    @classmethod
    def current(cls) -> Allotment:
        if session() is None:
            return cls()
        import ray

        runtime = ray.get_runtime_context()
        if runtime.get_actor_id() is None and runtime.get_task_id() is None:
            return cls()
        node = next(node for node in ray.nodes() if node["NodeID"] == runtime.get_node_id())
        return cls(
            runtime.get_assigned_resources().get("CPU", 0.0),
            tuple(map(str, runtime.get_accelerator_ids().get("GPU", ()))),
            node["Resources"].get("GPU", 0) > 0,
        )

    def context(self, options: ContextOptions, turn: int | None = None) -> Context:
        """`turn` counts this node's workers, which take unreserved GPUs in turn."""
        if self.cpus is None:
            return Context(options)
        options = dataclasses.replace(options, threads=options.threads or max(1, int(self.cpus)))
        context = Context(options)
        kept = self.choose(context.devices, os.getpid() if turn is None else turn)
        if kept == context.devices:
            return context
        return Context(dataclasses.replace(options, devices=tuple(device.id for device in kept)))

    def choose(self, devices: Sequence[Device], turn: int) -> list[Device]:
        """Keeps this worker's discrete cards, for every engine: Ray masks the others only from CUDA."""
        discrete = [x for x in devices if x.kind == "gpu" and not (x.integrated or x.emulated)]
        cards = sorted({_card(device) for device in discrete})
        if not cards or (self.managed and not self.gpus):
            own = set()
        elif self.gpus:
            own = self._reserved(discrete, cards, turn)
        else:
            own = {cards[turn % len(cards)]}
        kept = [device for device in devices if device not in discrete or _card(device) in own]
        if not kept:
            raise DeviceError(f"Ray hands out this node's GPUs, and gave this worker none. {RESERVE}")
        return kept

    def _reserved(self, devices: Sequence[Device], cards: Sequence[str], turn: int) -> set[str]:
        """Ray's ids are CUDA's, so what CUDA still shows is surest. NVIDIA's own list comes next."""
        masked = {_card(device) for device in devices if "device_id" in dict(device.capabilities)}
        if 0 < len(masked) <= len(self.gpus):
            return masked
        return {
            hardware.nvidia_hardware(each) or cards[(int(each) if each.isdecimal() else turn) % len(cards)]
            for each in self.gpus
        }


def _card(device: Device) -> str:
    """A provider that does not name its hardware is taken to have a card for each device."""
    return device.id if device.hardware == "cpu" else device.hardware
