"""Seeded random operations, compiled once with open sizes, give onnxruntime's answer at other sizes.

`TRIVIUM_TEST_SEEDS=40` draws more.
"""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import onnxruntime.capi.onnxruntime_pybind11_state as onnxruntime_errors
import pytest

from tests.providers.wgpu.operators.drawing import Case, Draw, fixed
from tests.providers.wgpu.operators.test_random_cases import DRAWERS
from tests.providers.wgpu.running import PROVIDER, execute
from trivium.graph.onnx.load import load
from trivium.graph.passes.extract import extract
from trivium.graph.passes.fold import fold
from trivium.providers.interface import Effort, Settings
from trivium.providers.refusal import RefusedValuesError
from trivium.providers.wgpu.kernels.registers import RegisterTiles

INVALID = (onnxruntime_errors.Fail, onnxruntime_errors.InvalidArgument, onnxruntime_errors.RuntimeException)


@functools.cache
def child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module", autouse=True)
def _stop_child():
    yield
    child().shutdown()
    child.cache_clear()


def reference_in_child(case):
    """Some empty inputs make onnxruntime divide by zero, which kills its process."""
    try:
        return child().submit(answer_or_none, case).result()
    except BrokenProcessPool:
        child.cache_clear()
        return None


def answer_or_none(case):
    try:
        return case.reference()
    except INVALID:
        return None


def stretched(array, old, new):
    """With each axis of one size at another, its elements repeated or cut."""
    for axis in np.flatnonzero(np.array(array.shape) == old):
        array = np.take(array, np.arange(new) % old, axis)
    return array


def check_opened(case, size, device, family, **options):
    """Opens every axis of this size. Gives how many sizes ran."""
    drawn = case.feeds
    for value in case.proto.graph.input:
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_value == size:
                dimension.dim_param = "open"
    model = fold(load(case.proto))
    if not model.operations or PROVIDER.support(device, model):
        return 0
    part = extract(model, model.operations)
    settings = Settings(options=(("family", family), *options.items()))
    executable = PROVIDER.compile(device, part, settings, Effort())
    ran = 0
    # A compile serves sizes up to four times its first, and buffers have room for an eighth more.
    for new in (size, size + 1, 1, 4 * size, 4 * size + 1, size - 1, 0):
        case.feeds = {name: stretched(array, size, new) for name, array in drawn.items()}
        if (expected := (answer_or_none if new else reference_in_child)(case)) is None:
            continue
        try:
            found = dict(zip(part.outputs, execute(executable, part, case.feeds, device), strict=True))
        except RefusedValuesError:
            assert not new, case.text
            continue
        values = {**case.feeds, **model.constants, **found}
        case.compare([values[name] for name in model.outputs], expected, f"{size} opened, at {new}")
        ran += 1
    return ran


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", sorted(DRAWERS.keys() - {"resize", "old_resize"}))
def test_other_sizes(name, minimum_gpu):
    """Cases that need the opened size fixed, as a weight's depth is, do not count."""
    wanted, checked = int(os.environ.get("TRIVIUM_TEST_SEEDS", 1)), 0
    for seed in range(20 * wanted):
        case = DRAWERS[name](draw := Draw(seed))
        if sizes := sorted({size for array in case.feeds.values() for size in array.shape if size}):
            checked += (
                check_opened(case, draw.pick(*sizes), minimum_gpu, draw.pick("hardware", "software")) > 1
            )
        if checked == wanted:
            return
    assert checked


@pytest.mark.parametrize("tiles", [RegisterTiles(0, 3, 8), RegisterTiles(1, 4, 2, 64)], ids=repr)
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_tiles_that_overhang_a_line(minimum_gpu, tiles, operator, kernel, stride):
    draw = Draw(0)
    x, weights = draw.array([5, 2, 5, 5]), fixed(draw.array([2, 2, kernel, kernel]), np.float32)
    case = Case(operator, x, weights, pads=[kernel // 2] * 4, strides=[stride] * 2)
    assert check_opened(case, 5, minimum_gpu, "software", kernel=repr(tiles)) >= 6


@pytest.mark.parametrize(
    ("mode", "transform", "scale"),
    [
        ("nearest", "asymmetric", 2),
        ("nearest", "half_pixel", 3),
        ("linear", "half_pixel", 4),
        ("cubic", "asymmetric", 2),
    ],
)
def test_enlarging_by_a_whole_number(minimum_gpu, mode, transform, scale):
    x, scales = Draw(0).array([1, 2, 5, 5]), fixed([1, 1, scale, 2], np.float32)
    case = Case("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=transform)
    assert check_opened(case, 5, minimum_gpu, "hardware") >= 6


def test_other_resizing_is_refused_for_open_sizes(minimum_gpu):
    case = Case("Resize", Draw(0).array([1, 2, 5, 5]), None, fixed([1, 1, 1.5, 2], np.float32))
    case.proto.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert "fixed sizes" in str(PROVIDER.support(minimum_gpu, fold(load(case.proto))))
