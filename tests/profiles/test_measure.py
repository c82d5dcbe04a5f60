"""Measuring devices: real ones for the mechanics, and a made-up one with a made-up clock for the figures."""

import logging
import math
from dataclasses import replace
from types import SimpleNamespace

import onnx.checker
import pytest

from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.graph.onnx.export import to_proto
from trivium.profiles import measure
from trivium.profiles.cache import Cache
from trivium.profiles.estimate import default_profile, estimate
from trivium.profiles.machine import Machine, device_key
from trivium.profiles.measure import device_profile, measure_device
from trivium.profiles.microbenchmarks import MICROBENCHMARKS
from trivium.profiles.profile import OPERATOR_CLASSES, CopyCost, Profile
from trivium.providers import registry
from trivium.providers.interface import Device, DeviceExecutable, Memory, Provider
from trivium.providers.isolation import Failure

DEVICE = Device("pretend:gpu", "gpu", "pretend", emulated=True, space="pretend", driver="1.0")
PRIOR = default_profile(DEVICE)
TRUTH = replace(
    PRIOR,
    launch=2e-3,
    overhead=4e-5,
    upload=CopyCost(1e-3, 2e9),
    download=CopyCost(3e-3, 1e9),
    throughput={name: PRIOR.throughput[name] / (2 + at % 3) for at, name in enumerate(OPERATOR_CLASSES)},
)


class Pretend(Provider, Memory):
    """Takes exactly as long as `TRUTH` says. Like a GPU, it does its work only when waited for."""

    name = "pretend"
    now = queued = compiles = 0
    refused = error = None
    truth = TRUTH

    def devices(self, emulate):
        return [DEVICE]

    def support(self, device, model):
        return {each.name: "no" for each in model.operations if each.op_type == self.refused}

    def compile(self, device, model, settings, effort):
        self.compiles += 1
        if self.error:
            raise self.error
        return Compiled(self, self.truth.launch + sum(estimate(model, self.truth).values()))

    def memory(self, device):
        return self

    def allocate(self, type):
        return type

    def upload(self, array, buffer):
        self.queued += TRUTH.upload.latency + buffer.nbytes / TRUTH.upload.bandwidth

    def download(self, buffer):
        self.now += TRUTH.download.latency + buffer.nbytes / TRUTH.download.bandwidth

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0


class Compiled(DeviceExecutable):
    def __init__(self, provider, seconds):
        self.provider, self.seconds = provider, seconds

    def bind(self, inputs, outputs):
        return self

    def __call__(self):
        self.provider.queued += self.seconds


@pytest.fixture
def pretend(monkeypatch):
    with registry.registered(Pretend()) as provider:
        monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: provider.now))
        yield provider


def test_every_class_has_a_valid_benchmark():
    assert sorted(MICROBENCHMARKS) == sorted(OPERATOR_CLASSES)
    for build in MICROBENCHMARKS.values():
        onnx.checker.check_model(to_proto(build(1)), full_check=True)


def test_measuring_recovers_the_true_costs(pretend):
    profile = measure_device(DEVICE)
    assert profile.measured
    assert profile.throughput == pytest.approx(TRUTH.throughput, rel=0.05)
    assert (profile.launch, profile.overhead) == pytest.approx((TRUTH.launch, TRUTH.overhead), rel=0.05)
    for found, true in ((profile.upload, TRUTH.upload), (profile.download, TRUTH.download)):
        assert (found.latency, found.bandwidth) == pytest.approx((true.latency, true.bandwidth), rel=0.01)


def test_a_passing_load_does_not_show(pretend, monkeypatch):
    def launch(self):
        pretend.queued += self.seconds * (2 if pretend.now < 0.7 else 1)

    monkeypatch.setattr(Compiled, "__call__", launch)
    assert measure_device(DEVICE).throughput == pytest.approx(TRUTH.throughput, rel=0.05)


def test_a_refused_class_keeps_its_prior(pretend):
    pretend.refused = "Conv"
    found = measure_device(DEVICE).throughput
    assert {name for name in found if found[name] == PRIOR.throughput[name]} == {"convolution", "depthwise"}
    pretend.error = UnsupportedError("cannot compile")
    assert measure_device(DEVICE).throughput == PRIOR.throughput


def test_a_very_slow_device_is_not_measured_to_the_end(pretend):
    pretend.truth = replace(TRUTH, throughput={name: rate / 500 for name, rate in PRIOR.throughput.items()})
    assert measure_device(DEVICE).throughput == pytest.approx(pretend.truth.throughput, rel=0.05)
    assert pretend.compiles < len(MICROBENCHMARKS)


def test_what_fails_in_a_child_process_is_never_compiled_here(pretend, monkeypatch):
    monkeypatch.setattr(measure, "trial_compile", lambda *_, **__: Failure("the compiler aborted"))
    assert (measure_device(DEVICE), pretend.compiles) == (PRIOR, 0)


def test_a_slow_start_does_not_use_up_the_time_and_a_hang_does(pretend, monkeypatch):
    def trial(device, model, settings, effort, seconds):
        pretend.now += seconds if fault or not pretend.compiles else 0
        return fault

    monkeypatch.setattr(measure, "trial_compile", trial)
    fault = None
    assert measure_device(DEVICE).throughput == pytest.approx(TRUTH.throughput, rel=0.05)
    fault, pretend.now = Failure("it hung"), 0
    assert not measure_device(DEVICE).measured
    assert pretend.now == measure._TRIAL_SECONDS


def test_a_profile_is_measured_once_and_a_stale_one_is_named(pretend, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    cache = Cache(tmp_path)
    assert device_profile(DEVICE, None, cache, measure=False) == PRIOR
    assert (pretend.compiles, cache.usage()) == (0, {})
    first, compiles = device_profile(DEVICE, None, cache, measure=True), pretend.compiles
    assert first.measured
    assert device_profile(DEVICE, None, cache, measure=True) == first
    assert (pretend.compiles, caplog.text) == (compiles, "")
    assert not device_profile(replace(DEVICE, driver="2.0"), None, cache, measure=False).measured
    assert "the driver of pretend:gpu changed from 1.0 to 2.0" in caplog.text


def test_a_profile_from_a_newer_version_is_ignored(tmp_path):
    Cache(tmp_path).put("profiles", device_key(DEVICE, None), b'{"format": "trivium-profile", "version": 9}')
    assert device_profile(DEVICE, None, Cache(tmp_path), measure=False) == PRIOR


def test_a_lost_device_gets_its_priors_which_are_not_cached(pretend, tmp_path, caplog):
    pretend.error = DeviceError("the device was lost")
    assert device_profile(DEVICE, None, Cache(tmp_path), measure=True) == PRIOR
    assert "the device was lost" in caplog.text
    assert Cache(tmp_path).usage() == {}


def check_real(device, monkeypatch):
    monkeypatch.setattr(measure, "SECONDS_PER_DEVICE", math.inf)
    profile = measure_device(device)
    assert profile.measured
    assert profile.throughput["elementwise"] != default_profile(device).throughput["elementwise"]
    assert all(
        0 < each < math.inf for each in (profile.launch, profile.overhead, *profile.throughput.values())
    )
    saved = Profile(Machine.current(), (profile,))
    assert Profile.loads(saved.dumps()) == saved


@pytest.mark.parametrize("name", ["onnxruntime:cpu", "openvino:cpu"])
def test_a_real_engine_is_measured(name, monkeypatch):
    devices = registry.discover(emulate=False, only=[name.partition(":")[0]]).devices
    check_real(next(device for device in devices if device.id == name), monkeypatch)


def test_a_real_adapter_is_measured(gpu, monkeypatch):
    monkeypatch.setattr(measure, "MICROBENCHMARKS", {"elementwise": MICROBENCHMARKS["elementwise"]})
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    check_real(gpu, monkeypatch)
