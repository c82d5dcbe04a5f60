"""A sample of the sweep, so that a fault in a new version of an engine shows. Its module runs all of it."""

import collections
import zlib

import pytest

from tests.sweep.cases import families
from tests.sweep.operators import REFUSED, RIGHT, UNDEFINED, Judge
from trivium.providers.openvino.operators import TRUSTED
from trivium.providers.wgpu.operators.table import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("kind", ["random", "node", "pattern"])
def test_one_case_of_each_family_is_right_or_refused(kind, gpu):
    counts, faults = collections.Counter(), []
    for family in families():
        if family.startswith(kind):
            number = zlib.crc32(family.encode())
            judge = Judge(family, number % 40)
            rarer = ("wgpu:0", "openvino:npu", "numpy:cpu", "onnxruntime:cpu/as-written")
            for device in ("onnxruntime:cpu", "openvino:cpu", rarer[number // 40 % len(rarer)]):
                counts[verdict := judge.verdict(device)] += 1
                if verdict not in (RIGHT, REFUSED, UNDEFINED):
                    faults.append(f"{family} {number % 40} {device}: {verdict}: {judge.trial}")
    assert faults == []
    assert counts[RIGHT] > counts.total() / 2


def test_every_operator_that_a_provider_claims_is_swept():
    swept = {
        f"{node.domain}.{node.op_type}".lstrip(".")
        for family, draw in families().items()
        for seed in range(150 if family.startswith("random") else 1)
        for node in draw(seed).proto.graph.node
    }
    trusted = {f"{domain}.{name}".lstrip(".") for domain, names in TRUSTED.items() for name in names}
    assert {name for name in trusted | OPERATORS.keys() if "Random" not in name} - swept == set()
