"""Keys and staleness: a measurement is reused where it holds, and nowhere else."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from trivium.profiles import machine
from trivium.profiles.environment import linux_drivers
from trivium.profiles.estimate import default_profile
from trivium.profiles.machine import Machine, device_key, environment_key, staleness
from trivium.profiles.profile import Profile
from trivium.providers.interface import Device

CPU = Device("engine:cpu", "cpu", "engine", "Chip", engine_version="1.0")
GPU = Device("engine:gpu", "gpu", "engine", "Card", space="card", hardware="card", driver="31.0")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@linux
def test_cores_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert Machine.current().cores == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("group", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            [4],
        ),
    ],
)
def test_quotas_are_read_from_both_versions_of_control_groups(tmp_path, group, files, quotas):
    write(tmp_path, {"proc/self/cgroup": group})
    write(tmp_path / "sys/fs/cgroup", files)
    assert list(machine._quotas(tmp_path)) == quotas


def test_the_device_key_follows_what_changes_timings():
    changes = [{}, {"name": "Other"}, {"driver": "32"}, {"engine_version": "2"}, {"emulated": True}]
    keys = [device_key(replace(GPU, **change), threads) for change in changes for threads in (1, 2)]
    assert len(set(keys)) == len(keys)
    assert device_key(replace(GPU, memory=1), 1) == device_key(GPU, 1)


def test_staleness_says_what_changed():
    here = Machine.current()
    profile = Profile(here, (default_profile(CPU, 4), default_profile(GPU, 4)))
    assert staleness(profile, [GPU, CPU], 4) == []
    assert staleness(profile, [replace(CPU, engine_version="1.1"), replace(GPU, driver="32.1")], 2) == [
        "the engine version of engine:cpu changed from 1.0 to 1.1.",
        "the thread count of engine:cpu changed from 4 to 2.",
        "the driver of engine:gpu changed from 31.0 to 32.1.",
    ]
    elsewhere = replace(profile, machine=replace(here, cpu="Other", cores=999))
    assert staleness(elsewhere, [CPU, replace(GPU, id="new:gpu", emulated=True)], 4) == [
        f"the CPU changed from Other to {here.cpu}.",
        f"the number of usable cores changed from 999 to {here.cores}.",
        "engine:gpu is in the profile, but is not available here.",
        "new:gpu (emulated) is available here, but is not in the profile.",
    ]


@linux
def test_the_environment_key_imports_no_engine_and_survives_discovery():
    script = """
import sys
from trivium.profiles.machine import environment_key
before = environment_key()
assert not {"onnxruntime", "openvino", "wgpu"} & set(sys.modules)
from trivium.providers.registry import discover
discover(emulate=True)
assert before and environment_key() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@linux
def test_the_environment_key_follows_engines_plug_ins_and_variables(tmp_path, monkeypatch):
    keys = [environment_key()]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("EDITOR", "another")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "true")
    write(tmp_path, {"requests-9.dist-info/entry_points.txt": "[console_scripts]"})
    assert environment_key() == keys[0]
    write(tmp_path, {"onnxruntime_gpu-9.dist-info/RECORD": ""})
    keys.append(environment_key())
    write(tmp_path, {"acme-1.dist-info/entry_points.txt": "[trivium.providers]\nacme = acme:Provider"})
    keys.append(environment_key())
    (tmp_path / "acme-1.dist-info").rename(tmp_path / "acme-2.dist-info")
    keys.append(environment_key())
    write(tmp_path, {"icd.json": '{"ICD": {"library_path": "./driver.so"}}', "driver.so": "1"})
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "icd.json"))
    keys.append(environment_key())
    write(tmp_path, {"driver.so": "upgraded"})
    keys.append(environment_key())
    assert len(set(keys)) == len(keys)


@linux
@pytest.mark.parametrize(
    "name",
    [
        "sys/class/drm/card0/device/uevent",
        "sys/class/accel/accel0/device/uevent",
        "sys/class/drm/card0/device/driver/module/version",
        "proc/driver/nvidia/version",
        "usr/share/vulkan/icd.d/intel.json",
        "etc/OpenCL/vendors/intel.icd",
        "usr/lib64/libze_intel_npu.so.1",
        "etc/ld.so.cache",
    ],
)
def test_a_new_or_changed_card_or_driver_is_noticed(tmp_path, name):
    seen = {tuple(linux_drivers(tmp_path))}
    for text in ("old", "newer"):
        write(tmp_path, {name: text})
        seen.add(tuple(linux_drivers(tmp_path)))
    assert len(seen) == 3


def test_there_is_no_environment_key_where_drivers_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert environment_key() is None
