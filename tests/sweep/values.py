"""Values that samples seldom have."""

import numpy as np

from tests.providers.wgpu.operators.drawing import Draw


def hard_floats(random, shape, dtype=np.float32, *, extreme=False):
    """One kind of hard values. Unless `extreme`, their squares and sums stay within the type's range."""
    reach = {2: (1, 4), 4: (6, 36), 8: (6, 36)}[np.dtype(dtype).itemsize][extreme]
    normal, sign = random.standard_normal(shape), random.choice([-1.0, 1.0], shape)
    whole = random.integers(-9, 10, shape)
    kinds = [
        lambda: normal,
        lambda: whole / 2,  # Ties, and the boundaries of rounding.
        lambda: whole * random.choice([3.0, 7.0, 41.0, 49.0] if reach > 1 else [1.0]),  # Exact multiples.
        lambda: np.nextafter((whole / 2).astype(dtype), (sign * 99).astype(dtype)) * (whole != 0),
        lambda: normal * 10.0 ** random.integers(-reach, 0),
        lambda: normal * 10.0 ** random.integers(1, reach + 1),
        lambda: sign * 10.0 ** random.uniform(-reach, reach, shape),
        lambda: normal + random.choice([-1, 1]) * 10.0 ** min(reach, random.integers(2, 5)),  # Cancellation.
        lambda: random.uniform(-1, 1, shape) * (120 if reach > 1 else 12),  # Where exponentials give out.
        lambda: -np.abs(normal) * 10 - 10,
        lambda: np.full(shape, random.choice([0.0, 1.0, -3.0, 0.1])),
        lambda: normal * (random.random(shape) < 0.3),
        lambda: sign * (1 + normal * 10.0 ** random.uniform(-6, -1, shape)),
    ]
    if extreme:
        limit = np.finfo(dtype if np.dtype(dtype).itemsize < 8 else np.float32).max
        edges = [0.0, -0.0, np.inf, -np.inf, limit, -limit, 2.0**23 + 1, 2.0**24, 2.0**31, 88.5, -87.0]
        kinds.append(lambda: np.where(random.random(shape) < 0.5, random.choice(edges, shape), normal))
    with np.errstate(over="ignore"):
        return np.asarray(kinds[random.integers(len(kinds))](), dtype)


def hard_integers(random, shape, dtype):
    """Small, or around where float16, float32 and int32 stop being exact."""
    limits = np.iinfo(dtype)
    edge = int(random.choice([0, 0, 2**11, 2**16, 2**24, 2**31, 2**53]))
    edge = edge if edge + 9 <= limits.max else 0
    values = random.integers(-9, 10, shape) + edge * random.integers(-1, 2, shape)
    return np.asarray(np.abs(values) if limits.min == 0 else values, dtype)


class HardDraw(Draw):
    """Makes the random cases of each operator draw hard values."""

    def array(self, shape, dtype=np.float32, extreme=False):
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            return hard_floats(self.random, shape, dtype, extreme=extreme)
        if dtype.kind in "iu" and extreme and dtype.itemsize > 1 and self.flag():
            return hard_integers(self.random, shape, dtype)
        return super().array(shape, dtype, extreme)
