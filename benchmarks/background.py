"""A session that tunes in the background, under steady traffic: its cost meanwhile, and where it ends."""

import itertools
import time
from functools import partial

import harness
import peers
import trivium
from suite import SUITE
from trivium.scheduler.worker import WORKER

OUR_TURN, PEER_TURN = 2.0, 0.25


def turn(run, requests, seconds, is_over=lambda: True):
    """Requests back to back: how many, in how long, and the longest of them."""
    start = now = time.perf_counter()
    count, longest = 0, 0.0
    while now - start < seconds or not is_over():
        run(next(requests))
        before, now = now, time.perf_counter()
        count, longest = count + 1, max(longest, now - before)
    return count, now - start, longest


def until_tuned(graph, peer, requests):
    """Turns of the graph and of its peer. Ours lasts until no step is under way, so it bears all tuning."""
    turns = []
    while not graph.statistics().tuned:
        time.sleep(harness.PAUSE / 2)
        ours = turn(graph.run, requests, OUR_TURN, partial(WORKER.wait, 0))
        turns.append((ours, turn(peer, requests, PEER_TURN)))
    return turns


def measure(report, entry, budget, rounds):
    name, inputs, peer = entry.name, entry.inputs(), peers.plain_onnxruntime(entry.path)
    with harness.empty_cache():
        graph = trivium.InferenceSession(entry.path, budget=budget).graph
        turns = until_tuned(graph, peer, itertools.cycle([entry.inputs(seed) for seed in range(4)]))
    with harness.empty_cache():
        blocking = trivium.compile(entry.path, samples=[inputs], budget=budget)
    answered = sum(count for (count, _, _), _ in turns)
    possible = sum(seconds * count / theirs for (_, seconds, _), (count, theirs, _) in turns)
    served = graph.statistics()
    note = f"{served.tuning_seconds:.1f} s of tuning in {served.seconds:.0f} s of requests"
    report.add(
        f"{name}: throughput while tuning / onnxruntime's", answered / possible, at_least=0.85, note=note
    )
    report.add(f"{name}: longest request meanwhile", 1e3 * max(ours[2] for ours, _ in turns), unit="ms")
    checking = 100 * served.check_seconds / served.seconds
    report.add(
        f"{name}: live checks / requests", checking, unit="%", at_most=3, note=f"{served.checks} checks"
    )
    calls = {"background": partial(graph.run, inputs), "blocking": partial(blocking.run, inputs)}
    times = harness.interleave(calls, rounds, seconds=0.1, calls=1)
    ratio, note = harness.ratio(times["background"], times["blocking"]), served.plans[-1].name
    report.add(f"{name}: final latency / blocking tuning's", ratio, at_most=1.05, note=note)
    report.add(f"{name}: error", harness.error(graph.run(inputs), peer(inputs)), unit="", at_most=1e-4)


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(models=["mobilenetv2", "minilm"])
    parser.add_argument("--budget", type=float, help="seconds for tuning; a run takes ten times as long")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    report = harness.Report("Tuning in the background", arguments.json)
    for name in arguments.models:
        measure(report, SUITE[name], arguments.budget, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
