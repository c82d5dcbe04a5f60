"""Variants are timed within the budget, and the winners are remembered. A made-up clock picks them."""

import numpy as np
import pytest

from tests.providers.wgpu import graphs
from trivium.providers.interface import Effort
from trivium.providers.wgpu import generation, tuning
from trivium.providers.wgpu.kernels.elements import Elements
from trivium.providers.wgpu.kernels.registers import RegisterTiles


class Store(dict):
    def get(self, kind, key):
        return super().get((kind, key))

    def put(self, kind, key, data):
        self[kind, key] = data


@pytest.fixture
def compile_with(gpu, monkeypatch):
    monkeypatch.setattr(generation, "candidates", lambda *_: [Elements(), RegisterTiles(0, 1, 4)])
    case = graphs.dense(np.random.default_rng(0), 64, 128, 64)
    return lambda effort: graphs.check(case, gpu, effort=effort).kernel_names[0]


def test_the_winner_is_remembered(compile_with, monkeypatch):
    timed, real = [], tuning.time_together

    def second_wins(gpu, dispatches):
        """The first variant is the one with 128 workgroups."""
        timed.append(real(gpu, dispatches))
        return sum(2.0 if workgroups[0] == 128 else 1.0 for _, _, workgroups in dispatches)

    monkeypatch.setattr(tuning, "time_together", second_wins)
    store = Store()
    assert compile_with(Effort(0, store)) == "reduction" and not timed and not store
    assert "registers" in compile_with(Effort(60, store)) and timed
    timed.clear()
    for seconds in (0, 60):
        assert "registers" in compile_with(Effort(seconds, store)) and not timed
    for key in store:
        store[key] = b"AVariantOfAnotherRelease()"
    assert compile_with(Effort(0, store)) == "reduction"
