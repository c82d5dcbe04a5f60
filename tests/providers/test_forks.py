"""A child forked while an engine is busy answers, and ends as it was asked to."""

import sys

import pytest

from tests.providers.running import run_python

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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks a process with threads safely")
def test_openvino_works_in_a_child_forked_during_requests():
    assert run_python(PROGRAM.format(device="openvino:cpu"), PYTHONWARNINGS="ignore") == "[7, 7, 7]"
