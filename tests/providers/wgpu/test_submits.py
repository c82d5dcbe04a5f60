"""Work that would hold a GPU too long goes in several submits, and gives the same answer."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.providers.wgpu import graphs
from tests.providers.wgpu.running import PROVIDER, node
from trivium.providers.wgpu import shader, submits
from trivium.providers.wgpu.shader import FIRST_WORKGROUP, Kernel


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 500))
def test_pieces_cover_every_workgroup_once(columns, rows, most):
    whole = Kernel("test", FIRST_WORKGROUP.format(0), (), (columns, rows, 1), work=7 * columns * rows)
    numbers = []
    for piece in submits.pieces(whole, most):
        first, (x, y, _) = int(piece.text.split()[-1].removesuffix("u;")), piece.workgroups
        numbers += [first + row * columns + column for row in range(y) for column in range(x)]
        assert piece.work <= max(most, 7)
    assert numbers == list(range(columns * rows))


@given(st.lists(st.integers(0, 100)), st.integers(100, 300))
def test_groups_keep_the_order_and_the_bound(works, most):
    groups = submits.group(works, most)
    assert [work for each in groups for work in works[each]] == works
    assert all(sum(works[each]) <= most for each in groups)


def test_slower_hardware_gets_shorter_submits(gpu):
    discrete = replace(gpu, emulated=False, integrated=False)
    assert submits.most_work(replace(discrete, integrated=True)) < submits.most_work(discrete) < np.inf


@pytest.mark.parametrize("widest", [shader.MOST_WORKGROUPS, 3], ids=["one row", "several rows"])
def test_a_long_kernel_runs_in_pieces(gpu, monkeypatch, widest):
    monkeypatch.setattr(shader, "MOST_WORKGROUPS", widest)
    monkeypatch.setattr(submits, "most_work", lambda _: 3000)
    feeds = {"x": graphs.normal(np.random.default_rng(0), 640)}
    launch = graphs.check(([node("Sin", "x", "y")], feeds, {}), gpu, family="hardware").scratch_launch()
    queue, submitted = PROVIDER.memory(gpu).gpu_device.queue, []
    monkeypatch.setattr(queue, "submit", submitted.append)
    launch()
    assert len(submitted) == len(launch.dispatches) > 1
