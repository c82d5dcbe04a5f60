"""Discovery: order, laziness, plug-ins, and engines that are broken."""

import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.providers.running import ROOT, install, run_python
from trivium.graph.errors import DeviceError
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.providers.numpy import NumpyProvider


class Counting(NumpyProvider):
    def __init__(self, name):
        self.name, self.calls = name, 0

    def devices(self, emulate):
        self.calls += 1
        return [
            Device(f"{self.name}:0", "gpu", self.name),
            Device(f"{self.name}:1", "gpu", self.name, emulated=True),
        ]


def identifiers(emulate, *only):
    return [device.id for device in registry.discover(emulate, only).devices]


def test_devices_come_in_priority_order_with_their_roles():
    found = registry.discover(False, ["numpy", "openvino", "onnxruntime"])
    assert [(x.id, x.role) for x in found.devices if x.id.endswith(":cpu")] == [
        ("onnxruntime:cpu", "reference"),
        ("openvino:cpu", "engine"),
        ("numpy:cpu", "last-resort"),
    ]
    assert not any(device.emulated or "azure" in device.id for device in found.devices)
    assert all(missing.cause and missing.fix for missing in found.missing)
    assert registry.provider_names()[:4] == ("onnxruntime", "openvino", "wgpu", "numpy")


def test_a_provider_is_asked_once_and_its_stand_ins_need_emulate():
    with registry.registered(Counting("extra")) as extra, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: identifiers(False, "extra"), range(8))) == [["extra:0"]] * 8
        assert extra.calls == 1
        assert identifiers(True, "extra") == ["extra:0", "extra:1"]
    with pytest.raises(DeviceError, match="no provider named 'extra'"):
        registry.provider("extra")


def test_a_replaced_provider_comes_back():
    original = registry.provider("numpy")
    with registry.registered(Counting("numpy")):
        assert identifiers(False, "numpy") == ["numpy:0"]
    assert identifiers(False, "numpy") == ["numpy:cpu"]
    assert registry.provider("numpy") is original


def test_engines_load_only_on_demand_and_write_nothing(tmp_path):
    code = """
import os, sys
from trivium.providers import registry
def audit(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        sys.stderr.write(event)
        raise RuntimeError(event)
sys.addaudithook(audit)
loaded = lambda: [x for x in ("onnxruntime", "openvino", "openvino_telemetry", "wgpu") if x in sys.modules]
registry.provider_names()
assert loaded() == []
registry.discover(False, ["onnxruntime"])
assert loaded() == ["onnxruntime"]
registry.discover(False, ["openvino"])
assert loaded() == ["onnxruntime", "openvino"]
from openvino import convert_model
print(os.environ["ORT_DISABLE_TELEMETRY"], os.environ["OPENVINO_TELEMETRY_OPTOUT"], callable(convert_model))
"""
    homes = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA", "XDG_CACHE_HOME"), str(tmp_path))
    assert run_python(code, ORT_DISABLE_TELEMETRY=None, OPENVINO_TELEMETRY_OPTOUT=None, **homes) == "1 1 True"
    assert list(tmp_path.iterdir()) == []


def test_the_example_works_beside_broken_engines_and_plug_ins(tmp_path):
    example = ROOT / "examples" / "third_party_provider"
    points = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]
    install(
        tmp_path, **points["trivium.providers"], absent="nowhere:X", exits="exits:X", other="builtins:dict"
    )
    (tmp_path / "exits.py").write_text("raise SystemExit('no licence')")
    (tmp_path / "openvino.py").write_text("raise OSError('libtbb is missing')")
    (tmp_path / "onnxruntime_ep_broken.py").write_text("raise OSError('libbroken is missing')")
    code = """
from tests.providers.running import *
found = registry.discover(False, set(registry.provider_names()) - {"wgpu"})
for missing in found.missing:
    print(missing.what, missing.cause, missing.fix)
model = parse("(float[3] x) => (y) { t = Tanh(x) y = Mul(t, x) }")
assert error(prepare("ufunc:cpu", model)(normal(3))[0], prepare(REFERENCE, model)(normal(3))[0]) < 1e-6
assert list(refusals("ufunc:cpu", parse("(float[3] x) => (y) { y = Exp(x) }"))) == ["Exp"]
"""
    lines = dict(line.split(" ", 1) for line in run_python(code, path=[tmp_path, example]).splitlines())
    assert "libtbb is missing" in lines["openvino"] and "pip install" in lines["openvino"]
    assert "libbroken is missing" in lines["onnxruntime:broken"]
    assert (
        "nowhere" in lines["absent"] and "no licence" in lines["exits"] and "not a subclass" in lines["other"]
    )
