"""A child forked while an engine is busy answers, and ends as it was asked to."""

import sys

import pytest

from tests.providers.running import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely with threads")

PROGRAM = """
import os, signal, sys, threading
from tests.providers.running import normal, parse, prepare

x = normal(4, 1024)
run = prepare("{device}", parse("(float[n, 1024] x) => (y) {{ y = MatMul(x, w) }}", w=normal(1024, 1024)))
expected, stop = run(x)[0], threading.Event()

def serve():
    while not stop.is_set():
        run(x)

threads = [threading.Thread(target=serve) for _ in range(2)]
[thread.start() for thread in threads]
statuses = []
for _ in range(3):
    if not (child := os.fork()):
        signal.alarm(20)
        sys.exit(7 if abs(run(x)[0] - expected).max() < 1e-3 else 1)
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
stop.set()
print(statuses)
"""

# A thread that `threading` does not know stands for an engine's worker.
BUSY_WORKER = """
import _thread, os, time
import numpy as np
from trivium.providers import forks

forks._SETTLING_SECONDS = {patience}
values = np.zeros(20_000_000)

def work():
    for _ in range({rounds}):
        np.random.default_rng(0).standard_normal(out=values)

with forks.in_engine:
    _thread.start_new_thread(work, ())
while not values[0]:
    time.sleep(0.001)
if not (child := os.fork()):
    os._exit(7 if values[{needed}] else 1)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
os._exit(0)
"""


def test_openvino_works_in_a_child_forked_during_requests():
    assert run_python(PROGRAM.format(device="openvino:cpu"), PYTHONWARNINGS="ignore") == "[7, 7, 7]"


def test_a_fork_waits_for_workers_that_outlast_the_call():
    program = BUSY_WORKER.format(patience=60, rounds=1, needed=-1)
    assert run_python(program, PYTHONWARNINGS="ignore") == "7"


def test_a_fork_goes_ahead_beside_a_thread_that_never_sleeps():
    program = BUSY_WORKER.format(patience=0.01, rounds=10**9, needed=0)
    assert run_python(program, PYTHONWARNINGS="ignore") == "7"
