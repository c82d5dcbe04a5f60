"""The general kernel, which can run any stage: an invocation takes whole elements or whole rows."""

from __future__ import annotations

from dataclasses import dataclass

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count
from trivium.providers.wgpu.ir.node import Index, assign, substitute
from trivium.providers.wgpu.kernels.product import extents, locate
from trivium.providers.wgpu.shader import Kernel, Shader


def split_axes(stage: Stage) -> tuple[list[Index], list[Index]]:
    """The axes that pick a row, and those along it. Without shared reductions each element is a row."""
    axes = [axis for axis in stage.axes if axis.variables]
    along = [] if stage.rows is None else [axis for axis in axes if axis not in stage.rows]
    return [axis for axis in axes if axis not in along], along


@dataclass(frozen=True)
class Elements:
    lanes: int = 64
    repeats: int = 1
    """Rows that each invocation takes in turn. Starting an invocation is slow on software adapters."""

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        rows, along = split_axes(stage)
        shader = Shader("rows" if along else "reduction" if stage.reductions() else "elements")
        (group,), lane = shader.workgroups([-(-count(rows) // (self.lanes * self.repeats))], self.lanes)
        with shader.loop(self.repeats, rolled=True) as turn:
            number = (group * self.repeats + turn) * self.lanes + lane
            with shader.when(number < count(rows)):
                at = locate(rows, shader.declare_index(shader.text(number), count(rows)))
                if along:
                    shader.hoist(substitute(stage.value, at))
                with shader.loops(extents(along)) as inner:
                    stage.store(shader, at | assign(along, inner))
        return [shader.finish()]
