"""What a turn of timing does."""

import time
from types import SimpleNamespace

import trivium
from tests.graphs import perceptron
from trivium.runtime.plans import width
from trivium.tuner import policy
from trivium.tuner.objectives import Throughput


class SlowProgram:
    """One request takes longer than a whole turn is meant to."""

    def __init__(self, plan):
        self.plan, self.model, self.runs = plan, SimpleNamespace(inputs=()), 0

    def run(self, inputs):
        self.runs += 1
        time.sleep(3 * policy.THROUGHPUT_TURN_SECONDS)


def test_a_slow_plan_is_timed_with_as_many_requests_in_flight_as_map_gives_it(cache_dir):
    program = SlowProgram(trivium.compile(perceptron(2), devices=["onnxruntime:cpu"], budget=0).plan)
    candidate = SimpleNamespace(members=[SimpleNamespace(program=program)])
    turn = Throughput([{}], mixed=False).turn(candidate)
    turn()
    program.runs = 0
    turn()
    assert program.runs >= width(program.plan) > 1
