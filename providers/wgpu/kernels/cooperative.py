"""Reductions that the lanes of a workgroup share: softmax, normalisations, and matrix times vector."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.providers.wgpu import storage
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count
from trivium.providers.wgpu.ir.indices import Index
from trivium.providers.wgpu.ir.node import BOOL, FLOAT32, Value, apply, where
from trivium.providers.wgpu.ir.substitution import substitute
from trivium.providers.wgpu.kernels.elements import split_axes
from trivium.providers.wgpu.kernels.product import locate, stride, typical
from trivium.providers.wgpu.shader import Kernel, Shader

_SUBGROUP_FUNCTIONS = {"add": "subgroupAdd", "max": "subgroupMax", "min": "subgroupMin"}


@dataclass(frozen=True)
class Cooperative:
    """A workgroup takes `rows` rows, and `slices` lanes share each. Both are powers of two."""

    rows: int
    slices: int
    subgroups: bool = False
    """Whether lanes join float32 sums and extremes within their subgroups first. It takes one row."""

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        rows, along = split_axes(stage)
        shader = Shader(
            f"{'rows' if along else 'reduction'} shared by {self.slices} lanes", subgroups=self.subgroups
        )
        (group,), lane = shader.workgroups([-(-count(rows) // self.rows)], self.rows * self.slices)
        spacing = 1 if _terms_are_neighbours(stage) else self.rows
        part = shader.pin(lane // spacing % self.slices)
        row = group * self.rows + (lane // self.slices if spacing == 1 else lane % self.rows)
        # Lanes past the last row repeat it, since all must reach the barriers.
        known: dict[Any, Any] = locate(rows, shader.pin(row.clamp(0, count(rows) - 1)))
        for node in stage.reductions():
            (operator, axes), term = node.detail, substitute(node.arguments[0], known)
            shader.hoist(term)
            total = shader.variable(node.arguments[1])
            with self._share(shader, part, count(axes)) as position:
                own = substitute(term, locate(axes, position))
                shader.vectorize(own)
                total.set(apply(operator, total.get(), own))
            if self.subgroups:
                known[node] = self._join_subgroups(shader, operator, total.get())
            else:
                known[node] = self._join(shader, operator, total.get(), lane, part, spacing)
        shader.hoist(substitute(stage.value, known))
        with shader.when(row < count(rows)), self._share(shader, part, count(along)) as position:
            stage.store(shader, known | locate(along, position))
        return [shader.finish()]

    @contextmanager
    def _share(self, shader: Shader, part: Index, length: int) -> Generator[Index]:
        with shader.loop(-(-length // self.slices)) as turn:
            position = turn * self.slices + part
            with shader.when(position < length):
                yield shader.declare_index(shader.text(position), length)

    def _join(
        self, shader: Shader, operator: str, own: Value, lane: Index, part: Index, spacing: int
    ) -> Value:
        """Join the slices' results as a tree, and give the whole to each."""
        memory = shader.workgroup_array(storage.register(own.dtype), lane.extent)
        shader.line(f"{memory[lane]} = {shader.text(own)};")
        half = self.slices
        while half := half // 2:
            shader.line("workgroupBarrier();")
            with shader.when(part < half):
                pair = (shader.let(memory[each], own.dtype) for each in (lane, lane + half * spacing))
                shader.line(f"{memory[lane]} = {shader.text(apply(operator, *pair))};")
        shader.line("workgroupBarrier();")
        return shader.let(memory[lane - part * spacing], own.dtype)

    def _join_subgroups(self, shader: Shader, operator: str, own: Value) -> Value:
        """As `_join`, with one barrier. It assumes neither a subgroup's size nor which lanes are in it."""
        joined = shader.let(f"{_SUBGROUP_FUNCTIONS[operator]}({shader.text(own)})", FLOAT32)
        if operator != "add":  # The built-in extremes may skip a NaN.
            unordered = shader.text(apply("is_nan", own, dtype=BOOL))
            joined = where(shader.let(f"subgroupAny({unordered})", BOOL), np.nan, joined)
        memory = shader.workgroup_array("f32", self.slices).name
        shader.line(f"if (subgroup_invocation_id == 0u) {{ {memory}[subgroup_id] = {shader.text(joined)}; }}")
        shader.line("workgroupBarrier();")
        total = shader.variable(shader.let(f"{memory}[0]", FLOAT32))
        with shader.block("for (var other = 1u; other < num_subgroups; other++)"):
            total.set(apply(operator, total.get(), shader.let(f"{memory}[other]", FLOAT32)))
        return total.get()


def _terms_are_neighbours(stage: Stage) -> bool:
    """Whether a row's terms lie closer together than the rows do, which decides how loads coalesce."""
    rows, node = split_axes(stage)[0], stage.reductions()[0]
    term = node.arguments[0]
    if not rows:
        return True
    if term.operator == "mul":
        term = next((factor for factor in term.arguments if rows[-1] in factor.variables), term)
    return stride(term, node.detail[1][-1]) <= stride(term, rows[-1])


def candidates(stage: Stage, capabilities: Capabilities) -> list[Cooperative]:
    """Best guess first; none where a reduction is short, or is not one for the whole row."""
    reductions, rows = stage.reductions(), set(split_axes(stage)[0])
    length = max((typical(node.detail[1]) for node in reductions), default=0)
    if length < 32 or any(not node.variables <= rows for node in reductions):
        return []
    if _terms_are_neighbours(stage):
        best = min(max(2 ** ((length // 4).bit_length() - 1), 16), 256)
        trees = [Cooperative(max(64 // each, 1), each) for each in dict.fromkeys((best, 32, 128))]
        plain = all(node.dtype == FLOAT32 and node.detail[0] in _SUBGROUP_FUNCTIONS for node in reductions)
        if not (capabilities.subgroups and plain and best >= 32):
            return trees
        return [*(Cooperative(1, each.slices, subgroups=True) for each in trees), trees[0]]
    wide = [Cooperative(32, 8), Cooperative(16, 16), Cooperative(8, 32)]
    # Few rows fill a GPU only if many lanes share each.
    return wide[::-1] if typical(rows) < 4096 and length >= 256 else wide
