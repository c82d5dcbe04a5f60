"""The general kernel, which can run any stage: an invocation takes whole elements or whole rows."""

from __future__ import annotations

from dataclasses import dataclass

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count
from trivium.providers.wgpu.ir.indices import Index
from trivium.providers.wgpu.ir.node import apply, loads
from trivium.providers.wgpu.ir.sizes import at_most
from trivium.providers.wgpu.ir.substitution import assign, substitute
from trivium.providers.wgpu.kernels.product import extents, locate
from trivium.providers.wgpu.shader import Kernel, Shader

_SHARED_LOADS = 8
"""In one term. With fewer, neighbours gain nothing by being computed together."""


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


@dataclass(frozen=True)
class Neighbours:
    """An invocation takes several results of one long-winded reduction, and loads what they share once."""

    count: int
    lanes: int

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        (node,), (*outer, last) = stage.reductions(), split_axes(stage)[0]
        (operator, axes), (term, identity) = node.detail, node.arguments
        shader = Shader(f"reduction for {self.count} neighbours")
        tiles = -(-last.extent // (self.count * self.lanes))
        (*position, tile), lane = shader.workgroups([*extents(outer), tiles], self.lanes)
        numbers = [(tile * self.lanes + lane) * self.count + each for each in range(self.count)]
        places = [assign((*outer, last), (*position, number)) for number in numbers]
        totals = [shader.variable(identity) for _ in places]
        with shader.loop(count(axes), rolled=True) as step:
            terms = [substitute(term, place | locate(axes, step)) for place in places]
            shader.vectorize(*terms)
            for total, own in zip(totals, terms, strict=True):
                total.set(apply(operator, total.get(), own))
        for number, place, total in zip(numbers, places, totals, strict=True):
            with shader.when(number < last.extent):
                stage.store(shader, {node: total.get(), **place})
        return [shader.finish()]

    @staticmethod
    def suits(stage: Stage) -> bool:
        reductions, (rows, along) = stage.reductions(), split_axes(stage)
        if len(reductions) != 1 or along or not rows or not at_most(count(reductions[0].detail[1]), 1024):
            return False
        return sum(rows[-1] not in each.variables for each in loads(reductions[0])) >= _SHARED_LOADS
