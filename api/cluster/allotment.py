"""Turns what Ray gave this process into a context: threads to match its CPUs, and one GPU of the node's."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trivium.cluster.runtime import session
from trivium.context import Context
from trivium.graph.errors import DeviceError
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
        """Of each provider's discrete GPUs only one stays: Ray masks the others from CUDA, but not Vulkan."""
        discrete: defaultdict[str, list[Device]] = defaultdict(list)
        for device in devices:
            if device.kind == "gpu" and not (device.integrated or device.emulated):
                discrete[device.provider].append(device)
        if self.gpus and self.gpus[0].isdecimal():
            turn = int(self.gpus[0])
        barred = self.managed and not self.gpus
        kept = [
            device
            for device in devices
            if device not in (group := discrete[device.provider])
            or (not barred and device == group[turn % len(group)])
        ]
        if not kept:
            raise DeviceError(f"Ray hands out this node's GPUs, and gave this worker none. {RESERVE}")
        return kept
