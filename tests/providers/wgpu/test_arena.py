"""Tensors that are alive together never share bytes."""

import itertools
import random

from trivium.providers.wgpu.arena import Lifetime, live_peak, place


def test_random_lifetimes_do_not_overlap_and_waste_little():
    generator = random.Random(0)
    waste = []
    for largest in (1 << 30, 20000) * 20:
        lifetimes = {
            n: Lifetime(generator.randrange(1024, 16000, 4), n, n + generator.choice([1, 1, 1, 2, 5]))
            for n in range(40)
        }
        layout = place(lifetimes, 256, largest)
        assert max(layout.sizes) <= largest
        for (a, one), (b, other) in itertools.permutations(lifetimes.items(), 2):
            (buffer, start), (other_buffer, other_start) = layout.places[a], layout.places[b]
            assert start % 256 == 0 and start + one.nbytes <= layout.sizes[buffer]
            if buffer == other_buffer and one.first <= other.last and other.first <= one.last:
                assert not start <= other_start < start + one.nbytes
        if len(layout.sizes) == 1:
            waste.append(layout.sizes[0] / live_peak(lifetimes))
    assert min(waste) >= 1 and max(waste) <= 1.2
