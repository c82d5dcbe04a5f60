"""Machines that are not here, from what their drivers and engines list. Each file says where it came from."""

import dataclasses
import tomllib
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.providers.running import DictionaryStore, parse
from trivium.cluster.allotment import Allotment
from trivium.providers import hardware, registry
from trivium.providers.hardware import nvidia, vulkan
from trivium.providers.hardware.card import Card, marks_of
from trivium.providers.interface import Device, Effort, Settings
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators import discovery, opening, plug_ins, vendors
from trivium.providers.openvino import devices as openvino_devices
from trivium.providers.openvino import engine as openvino
from trivium.providers.wgpu import adapters

RELU = parse("(float[1, 4] x) => (y) { y = Relu(x) }")


def listing(name):
    return tomllib.loads((Path(__file__).with_name("listings") / f"{name}.toml").read_text())


def card(address="", uuid="", luid=0, **fields):
    return Card(marks=marks_of(address, bytes.fromhex(uuid), luid), **fields)


def entry(provider, type, vendor, product, options=(), metadata=()):
    seen = SimpleNamespace(
        type=SimpleNamespace(name=type),
        vendor="",
        vendor_id=vendor,
        device_id=product,
        metadata=dict(metadata),
    )
    return SimpleNamespace(ep_name=provider, ep_options=dict(options), ep_metadata={}, device=seen)


class Session:
    """Stands for both the options and the session, and notes where it was pointed."""

    def __init__(self):
        self.providers, self.entry = {}, None

    def add_session_config_entry(self, key, value):
        pass

    def add_provider_for_devices(self, entries, options):
        (self.entry,) = entries
        self.providers = {self.entry.ep_name: options}

    def open(self, providers):
        self.providers = self.providers or dict(providers)
        for options in self.providers.values():
            if folder := options.get("trt_engine_cache_path"):
                self.found_engine = Path(folder, "graph.engine").exists()
                Path(folder, "graph.engine").touch() if not self.found_engine else None
        return self

    def get_providers(self):
        return list(self.providers)

    def get_provider_graph_assignment_info(self):
        return []


@pytest.fixture
def machine(monkeypatch):
    """Makes the engines and drivers answer from a listing, and gives the accelerators by id."""
    patch = monkeypatch.setattr

    def enter(listed):
        def cards(source):
            return lambda: tuple(card(**each) for each in listed.get(source, ()))

        def property_of(target, name):
            value = listed["openvino"][target][name]
            return SimpleNamespace(**value) if isinstance(value, dict) else value

        monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
        patch(discovery, "sys", SimpleNamespace(platform=listed["platform"][0]))
        patch(discovery, "platform", SimpleNamespace(machine=lambda: listed["platform"][1]))
        patch(hardware, "platform", SimpleNamespace(mac_ver=lambda: ["26.1"]))
        patch(vulkan, "cards", cards("vulkan"))
        patch(nvidia, "cards", cards("nvml"))
        patch(nvidia, "cuda_cards", cards("cuda"))
        patch(engine.load(), "get_available_providers", lambda: listed["providers"])
        patch(engine.load(), "get_ep_devices", lambda: [entry(**each) for each in listed["entries"]])
        package = SimpleNamespace(__name__="plug_in", get_qnn_htp_path=lambda: "QnnHtp.dll")
        patch(plug_ins, "_register_all", lambda: (dict.fromkeys(listed.get("plug_ins", ()), package), ()))
        patch(opening, "session_options", lambda *_: sessions.append(Session()) or sessions[-1])
        patch(opening, "open_session", lambda model, options, unwanted, providers: options.open(providers))
        limits = defaultdict(lambda: 1 << 30)
        found = [SimpleNamespace(info=info, limits=limits, features=()) for info in listed["adapters"]]
        patch(adapters, "_enumerate", lambda: found)
        patch(openvino, "supported_properties", lambda target: listed["openvino"][target])
        core = SimpleNamespace(available_devices=list(listed.get("openvino", ())), get_property=property_of)
        patch(openvino, "core", lambda: core)
        everything = [
            *discovery.find_accelerators(False),
            *openvino_devices.find_devices(False),
            *(device for device, _ in adapters._discover.__wrapped__()),
        ]
        assert all(registry.names_npu(x.id) == (x.kind == "npu") for x in everything if isinstance(x, Device))
        enter.missing = {x.what: x for x in everything if not isinstance(x, Device)}
        return {x.id: x for x in everything if isinstance(x, Device) and x.kind != "cpu"}

    def session(device, settings=Settings(), effort=Effort()):  # noqa: B008 - both are frozen
        patch("trivium.providers.onnxruntime.accelerators.compiler.host_executable", lambda *_: None)
        registry.provider("onnxruntime").compile(device, RELU, settings, effort)
        return sessions[-1]

    sessions, enter.session = [], session
    return enter


def by_hardware(devices):
    groups = defaultdict(set)
    for device in devices.values():
        groups[device.hardware].add(device.id)
    return groups


def test_a_core_ultra_laptop_has_one_gpu_that_three_engines_see(machine):
    devices = machine(listing("core-ultra-laptop"))
    assert by_hardware(devices) == {
        "gpu-8086-7d55-0": {"onnxruntime:dml", "openvino:gpu", "wgpu:0"},
        "npu-8086": {"openvino:npu"},
    }
    # DirectML reports only the 128 MB that are set aside.
    assert all(x.integrated and x.memory > 1 << 30 and x.driver for x in devices.values())
    assert "32.0.101.6790" in devices["openvino:gpu"].driver and "1004023" in devices["openvino:npu"].driver
    assert not devices["openvino:npu"].takes_open_shapes and devices["onnxruntime:dml"].takes_open_shapes
    assert machine.session(devices["onnxruntime:dml"]).enable_mem_pattern is False


@pytest.mark.parametrize(
    "absent", ["vulkan", "DEVICE_UUID DEVICE_LUID", "DEVICE_UUID DEVICE_LUID GPU_DEVICE_ID"]
)
def test_it_is_one_gpu_too_where_a_driver_says_less(machine, absent):
    listed = listing("core-ultra-laptop")
    for name in absent.split():
        (listed if name == "vulkan" else listed["openvino"]["GPU"]).pop(name)
    assert len(by_hardware(machine(listed))["gpu-8086-7d55-0"]) == 3


@pytest.mark.parametrize("absent", [None, "nvml"])
def test_identical_cards_are_told_apart_in_whatever_order_they_are_listed(machine, absent):
    devices = machine(listing("two-nvidia-cards") | ({absent: []} if absent else {}))
    assert by_hardware(devices) == {
        "gpu-10de-2684-0": {"onnxruntime:cuda", "onnxruntime:tensorrt", "onnxruntime:webgpu", "wgpu:1"},
        "gpu-10de-2684-1": {"onnxruntime:cuda.1", "onnxruntime:tensorrt.1", "wgpu:0"},
    }
    assert len({device.memory_pool for device in devices.values()}) == 2
    assert all(x.memory == 25_757_220_864 and "580.95.05" in x.driver for x in devices.values())
    assert (
        devices["onnxruntime:tensorrt.1"].space == devices["onnxruntime:cuda.1"].space == "onnxruntime:cuda.1"
    )
    assert "not an Intel GPU" in machine.missing["openvino:gpu"].cause


def test_cuda_and_tensorrt_get_their_card_their_cap_and_their_cache(machine, monkeypatch):
    preloads = []
    monkeypatch.setattr(engine.load(), "preload_dlls", lambda: preloads.append(1))
    vendors._preload_cuda.cache_clear()
    devices = machine(listing("two-nvidia-cards"))
    capped = dataclasses.replace(devices["onnxruntime:cuda.1"], memory=1000)
    assert machine.session(capped).providers == {
        vendors.CUDA: {"device_id": "1", "use_tf32": "0", "gpu_mem_limit": "1000"}
    }
    assert preloads == [1]
    tensorrt, store = devices["onnxruntime:tensorrt.1"], DictionaryStore()
    first = machine.session(tensorrt, effort=Effort(0, store, "one"))
    assert [(name, x["device_id"]) for name, x in first.providers.items()] == [
        (vendors.TENSORRT, "1"),
        (vendors.CUDA, "1"),
    ]
    later = [
        machine.session(tensorrt, Settings(precision), Effort(0, store, key))
        for precision, key in ((None, "one"), (None, "other weights"), ("f16", "one"))
    ]
    assert [each.found_engine for each in (first, *later)] == [False, True, False, False]
    assert later[-1].providers[vendors.TENSORRT]["trt_fp16_enable"] == "True"


def test_a_ray_worker_gets_one_card_through_every_engine(machine):
    def cards(allotment, devices, turn=0):
        kept = allotment.choose(list(devices.values()), turn)
        assert {"cuda", "tensorrt"} <= {x.id.partition(":")[2].partition(".")[0] for x in kept}
        assert any(x.provider == "wgpu" for x in kept)
        return sorted({device.hardware[-1] for device in kept})

    listed = listing("two-nvidia-cards")
    devices = machine(listed)
    assert [cards(Allotment(1), devices, turn) for turn in range(3)] == [["0"], ["1"], ["0"]]
    assert cards(Allotment(1, ("GPU-2b2b2b2b-2b2b",), True), devices) == ["1"]
    assert cards(Allotment(1, ("0", "1"), True), devices) == ["0", "1"]
    masked = machine(listed | {"cuda": listed["cuda"][1:]})
    assert masked["onnxruntime:cuda"].hardware == "gpu-10de-2684-1"
    assert cards(Allotment(1, ("1",), True), masked) == ["1"]


def test_a_slice_of_a_card_has_only_its_own_memory(machine):
    listed = listing("two-nvidia-cards")
    devices = machine(listed | {"cuda": [listed["cuda"][0] | {"memory": 5 << 30}]})
    assert (devices["onnxruntime:cuda"].memory, devices["onnxruntime:cuda"].hardware[-1]) == (5 << 30, "0")


@pytest.mark.parametrize("lists_core_ml", [True, False])
def test_a_mac_has_one_gpu_and_a_neural_engine(machine, lists_core_ml):
    listed = listing("mac")
    devices = machine(listed if lists_core_ml else listed | {"entries": listed["entries"][2:]})
    assert by_hardware(devices) == {
        "gpu-apple": {"onnxruntime:coreml", "onnxruntime:webgpu", "wgpu:0"},
        "npu-apple": {"onnxruntime:coreml.npu"},
    }
    assert all(x.integrated and "macOS 26.1" in x.driver for x in devices.values())
    assert devices["onnxruntime:coreml.npu"].precisions == ("f16",)
    for name, kind, units, format in (
        ("onnxruntime:coreml", "GPU", "CPUAndGPU", "MLProgram"),
        ("onnxruntime:coreml.npu", "NPU", "CPUAndNeuralEngine", "NeuralNetwork"),
    ):
        session = machine.session(devices[name])
        options = session.providers[vendors.COREML]
        assert options["ModelFormat"] == format and "ModelCacheDirectory" in options
        assert options.get("MLComputeUnits") == (None if lists_core_ml else units)
        assert not lists_core_ml or session.entry.device.type.name == kind


def test_a_snapdragon_has_a_real_npu(machine):
    devices = machine(listing("snapdragon-laptop"))
    npu = devices["onnxruntime:qnn"]
    assert set(devices) == {npu.id, "wgpu:0"}
    assert (npu.kind, npu.emulated, npu.on_request, npu.takes_open_shapes) == ("npu", False, False, False)
    session = machine.session(npu)
    assert session.entry.device.type.name == "NPU" and "soc_model" not in session.providers[vendors.QNN]


def test_vulkan_is_read_as_wgpu_reads_it(gpu):
    if not gpu.driver.startswith("Vulkan"):
        pytest.skip("wgpu does not use Vulkan here")
    seen = next(each for each in vulkan.cards(software=True) if each.name == gpu.name)
    assert seen.driver in gpu.driver and seen.memory > 1 << 28 and seen.marks
