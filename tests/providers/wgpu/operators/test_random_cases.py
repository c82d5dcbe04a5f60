"""Seeded random operations give onnxruntime's answer. `TRIVIUM_TEST_SEEDS=200` draws more."""

import inspect
import os

import pytest

from tests.providers.wgpu.operators import layer_cases, tensor_cases
from tests.providers.wgpu.operators.drawing import Draw

DRAWERS = {
    name: function
    for module in (tensor_cases, layer_cases)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
SEEDS = {
    "fused": 13,
    "dynamic_quantize": 3,
    "normalization": 8,
    "recurrent": 4,
    "top_k": 4,
    "group_query_attention": 8,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", DRAWERS)
def test_at_minimum_limits_and_the_adapters_own(name, gpu, minimum_gpu):
    for seed in range(int(os.environ.get("TRIVIUM_TEST_SEEDS", SEEDS.get(name, 5)))):
        DRAWERS[name](Draw(seed)).check(minimum_gpu if seed % 3 else gpu)
