"""Trial compiles: a crash or hang costs one candidate, and no child outlives its use."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.providers.running import DictionaryStore, find, normal, parse, start_python
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.providers.interface import Device, Effort, Settings
from trivium.providers.isolation import ask, shutdown, supervisor, trials
from trivium.providers.isolation.trials import trial_compile

MODEL = parse("(float[n, 32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 32))


def faulty(fault, **fields):
    return Device("faulty:0", "gpu", "faulty", fault, **fields)


def failure(fault, model=MODEL, effort=None, timeout=60, **options):
    return trial_compile(faulty(fault), model, Settings(), effort or Effort(), seconds=timeout, **options)


def trial(*arguments, **options):
    found = failure(*arguments, **options)
    return found and found.reason


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_gone(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "reason", "lost", "passes"),
    [
        ("abort", "last words", False, True),
        ("abort in run", "crashed", False, True),
        ("refuse", "it is too large", False, False),
        ("lost", "crashed", True, True),
        ("out of memory", "out of memory", True, True),
    ],
)
def test_a_failure_is_a_reason_and_says_whether_it_may_pass(pid_file, fault, reason, lost, passes):
    found = failure(fault)
    assert reason in found.reason and (found.lost, found.retry_at is not None) == (lost, passes)


def test_a_hang_is_cut_short_and_the_next_trial_is_unharmed(pid_file):
    assert trial("none") is None
    first = psutil.Process(int(pid_file.read_text()))
    assert trial("hang", timeout=0.5) == "the trial compile did not finish in 0.5 s"
    assert not first.is_running()
    assert trial("none") is None


def test_only_success_and_refusal_are_remembered_for_good(monkeypatch):
    outcomes, now, store = [], [0.0], DictionaryStore()

    def scripted(device, model, *_):
        if model.constants and (error := outcomes.pop()):
            raise error

    def is_tried(outcome, key="subgraph"):
        outcomes[:] = [outcome]
        trial_compile(find("openvino:npu")[0], MODEL, Settings(), Effort(0, store), verdict_key=key)
        return not outcomes

    monkeypatch.setattr(trials, "_trial", scripted)
    monkeypatch.setattr(trials, "time", SimpleNamespace(time=lambda: now[0]))
    crash = supervisor.ChildEnded("it", "crashed")
    assert [is_tried(DeviceError("reset")) for _ in range(3)] == [True] * 3
    assert [is_tried(crash) for _ in range(3)] == [True, False, False]
    now[0] += 61
    assert [is_tried(crash), is_tried(None)] == [True, False]
    now[0] += 601
    assert is_tried(None) and is_tried(UnsupportedError("no"), "other")
    now[0] += 1e9
    assert not is_tried(crash) and not is_tried(None, "other")


def test_a_trial_that_is_ended_at_exit_is_not_held_against_the_device(pid_file):
    store = DictionaryStore()
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(failure, "hang", effort=Effort(0, store), verdict_key="subgraph")
        assert eventually(pid_file.exists)
        supervisor._stop_all()
        assert outcome.result().lost and not store.entries and not supervisor._alive


def where_and_what(device, model):
    if device.name == "abort":
        os.abort()
    return [os.getpid(), model.operations[0].op_type]


def test_a_question_is_answered_in_a_child_whose_crash_is_an_error(pid_file):
    pid, operator = ask(where_and_what, faulty("none"), MODEL)
    assert pid != os.getpid() and operator == "MatMul"
    with pytest.raises(DeviceError, match="faulty:0 crashed"):
        ask(where_and_what, faulty("abort"), MODEL)


def test_one_worker_serves_many_trials_and_fills_the_store(pid_file):
    store = DictionaryStore()
    store.put("kernels", "given", b"from the parent")
    assert trial("none") is None
    first = pid_file.read_text()
    assert trial("store", effort=Effort(0, store, "key")) is None
    assert store.entries["kernels", "key"] == b"from the parent" + normal(32, 32).tobytes()
    assert pid_file.read_text() == first
    shutdown()
    assert is_gone(pid_file)


def test_an_idle_worker_ends_by_itself(pid_file, monkeypatch):
    monkeypatch.setattr(supervisor, "_IDLE_SECONDS", 0.1)
    assert trial("none") is None
    assert eventually(lambda: is_gone(pid_file))
    assert "too large" in trial("refuse")


def test_a_worker_that_cannot_start_is_not_held_against_the_device(pid_file, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_BOOTSTRAP", "raise SystemExit(3)")
    assert trial("abort") is None
    assert "without a trial" in caplog.text


def test_shaders_made_by_functions_reach_the_worker(pid_file):
    operator = CustomOperator("Twice", wgsl=lambda x: f"size{x[0][0]}", workgroups=lambda x: (1,))
    text = "(float[2] a, float[3] b) => (y, z) { y = trivium.custom.Twice(a) z = trivium.custom.Twice(b) }"
    assert trial("shader", parse(text, custom_operators=[operator])) == "size2 size3"


def test_the_npu_passes_even_where_made_up_inputs_do_not_suit():
    model = parse("(int64[1] i) => (y) { y = Gather(w, i) }", w=normal(1, 4))
    store = DictionaryStore()
    assert trial_compile(find("openvino:npu")[0], model, Settings(), Effort(0, store, "key")) is None
    assert len(store.entries) == 1
    shutdown()


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_a_script_with_no_main_guard_leaves_nothing_behind(pid_file, tmp_path, ending):
    script, temporary = tmp_path / "script.py", tmp_path / "temporary"
    temporary.mkdir()
    script.write_text("""
import signal
from tests.providers.test_isolation import trial
signal.signal(signal.SIGINT, signal.default_int_handler)
print("started", flush=True)
trial("hang", timeout=10)
""")
    parent = start_python(script, path=[tmp_path], TMPDIR=str(temporary))
    try:
        assert eventually(lambda: pid_file.exists() and pid_file.read_text())
    finally:
        parent.send_signal(getattr(signal, ending))
    output, errors = parent.communicate(timeout=30)
    assert output == "started\n" and ("KeyboardInterrupt" in errors) == (ending == "SIGINT")
    assert eventually(lambda: is_gone(pid_file))
    assert list(temporary.iterdir()) == []
