"""MiniLM called from many threads with mixed lengths: right answers, flat memory, and total time."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import harness
import peers
import trivium
from suite import SUITE

ROUNDS = 10
DISTINCT_REQUESTS = 400


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--calls", type=int, default=10_000, help="for each engine")
    parser.add_argument("--threads", type=int, default=8)
    arguments = parser.parse_args()
    entry, random = SUITE["minilm"], np.random.default_rng(0)

    # Like the lengths of queries and sentences: mostly short, with a long tail.
    lengths = random.lognormal(np.log(16), 0.7, DISTINCT_REQUESTS).clip(3, 128).astype(int)
    requests = [entry.inputs(seed, length=length) for seed, length in enumerate(lengths)]
    reference = peers.plain_onnxruntime(entry.path)
    expected = [reference(request) for request in requests]
    batches = np.array_split(random.integers(len(requests), size=arguments.calls), ROUNDS)

    with harness.empty_cache(), ThreadPoolExecutor(arguments.threads) as pool:
        graph = trivium.compile(entry.path, samples=[entry.inputs(length=int(np.median(lengths)))])
        engines = {"trivium": graph.run, "onnxruntime": reference}
        seconds, errors = {name: [] for name in engines}, {name: [] for name in engines}
        resident = []
        for number, batch in enumerate(batches):
            for name in sorted(engines, reverse=number % 2 == 1):

                def call(index, run=engines[name]):
                    return harness.error(run(requests[index]), expected[index])

                time.sleep(harness.PAUSE)
                start = time.perf_counter()
                errors[name].extend(pool.map(call, batch))
                seconds[name].append(time.perf_counter() - start)
            resident.append(harness.resident())
            harness.progress(f"round {number + 1} of {ROUNDS}: {resident[-1] / 1e6:,.0f} MB resident")

    used = set(lengths[np.concatenate(batches)])
    title = f"{arguments.calls:,} calls from {arguments.threads} threads, {len(used)} lengths"
    report = harness.Report(title, arguments.json)
    wrong = sum(error > 1e-4 for error in errors["trivium"])
    report.add("wrong answers", wrong, unit="", at_most=0, note=f"worst error {max(errors['trivium']):.1e}")
    total = {name: sum(each) for name, each in seconds.items()}
    ratio = harness.ratio(seconds["trivium"], seconds["onnxruntime"])
    ratio = ratio._replace(value=total["trivium"] / total["onnxruntime"])
    note = ", ".join(f"{name} {each:.1f} s" for name, each in total.items())
    report.add("total time / onnxruntime's", ratio, at_most=1.1, note=note)
    # Arenas and caches fill during the first calls; a leak would go on through the second half.
    half = resident[ROUNDS // 2 - 1]
    note = f"{resident[0] / 1e6:,.0f} MB after the first tenth, {resident[-1] / 1e6:,.0f} MB at the end"
    report.add("resident memory at the end / halfway", resident[-1] / half, at_most=1.05, note=note)
    report.finish()


if __name__ == "__main__":
    main()
