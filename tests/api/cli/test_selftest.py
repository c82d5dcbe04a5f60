"""The self-test passes on sound devices, and names what a broken one was doing."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from trivium.providers import registry
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu import WgpuProvider
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.kernels.variants import catalogue
from trivium.selftest import cases, examination, findings, jobs, networks


@pytest.fixture
def cpu():
    return registry.discover(False, ["onnxruntime"]).devices[0]


def test_the_report_has_checks_rates_and_networks(cli):
    result = cli("selftest --devices onnxruntime:cpu --report report.json")
    report = json.loads(Path("report.json").read_text())
    assert {each["outcome"] for each in report["findings"]} == {"passed"}
    assert {each["name"] for each in report["findings"]} >= {*cases.OPERATORS, *examination.NETWORKS}
    assert all(each["seconds"] > 0 for each in report["findings"] if each["section"] != "check")
    assert "onnxruntime" in report["packages"] and "GFLOP/s" in result.out


def test_what_has_no_time_is_unfinished(cli):
    result = cli("selftest --devices onnxruntime:cpu --seconds 0.01 --json", status=1)
    assert [each["outcome"] for each in result.json["findings"]] == ["unfinished"]
    assert "--seconds" in cli("selftest --seconds 0", status=1).err


def test_a_process_that_dies_is_a_finding(cpu):
    (finding,) = jobs.run_all([replace(cpu, provider="absent")], 60, print)[-1:]
    assert finding.outcome == "failed" and "absent" in finding.detail


def test_a_wrong_answer_fails_its_check(gpu, monkeypatch):
    from trivium.providers.wgpu import scalars

    monkeypatch.setitem(scalars.FUNCTIONS["sin"], "float", "cos({0})")
    monkeypatch.setattr(cases, "OPERATORS", {name: cases.OPERATORS[name] for name in ("Sin", "Exp")})
    found = examination.examine_device(gpu)
    outcomes = [next(found).outcome for _ in range(4)]
    assert outcomes == ["unfinished", "failed", "unfinished", "passed"]


@pytest.mark.parametrize("kind", cases.LAYERS)
def test_each_named_variant_is_the_kernel_that_runs(gpu, kind):
    for case in cases.LAYERS[kind].values():
        model, variant = case().model, catalogue(Capabilities.of(gpu))[kind][-2]
        compile = partial(WgpuProvider().compile, gpu, model, effort=Effort())
        held = compile(Settings(options=(("kernel", repr(variant)),))).scratch_launch().dispatches
        other = catalogue(Capabilities.of(gpu))[kind][-1]
        assert (
            held[0][0]
            is not compile(Settings(options=(("kernel", repr(other)),))).scratch_launch().dispatches[0][0]
        )


def test_a_stand_in_is_compared_with_its_own_kind_and_marked(gpu, cpu, monkeypatch):
    monkeypatch.setitem(examination.NETWORKS, "encoder", partial(networks.encoder, 1, 16, 2, 8))
    monkeypatch.setattr(examination, "_TIMING_SECONDS", 0)
    timed = [each for each in examination.time_network("encoder", [cpu, gpu]) if each.seconds]
    assert [(each.device, each.outcome) for each in timed] == [(cpu.label, "passed"), (gpu.label, "passed")]
    assert "x onnxruntime" not in "".join(findings.network_lines(timed, [cpu, gpu]))
    rival = replace(cpu, id="onnxruntime:rival", kind="gpu")
    timed[0] = replace(timed[0], device=rival.label, seconds=2 * timed[1].seconds)
    assert "2.00x onnxruntime:rival" in findings.network_lines(timed, [rival, gpu])[-1]
