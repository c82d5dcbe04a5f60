"""Where MiniLM runs on real sentences, whose lengths keep changing, with an accelerator preferred.

`python benchmarks/shapes.py [--prefer npu]`. Without the hardware a stand-in runs, whose times mean nothing.
"""

import argparse
import os
import tempfile
import time

import numpy as np
import onnxruntime

import trivium
from suite import SUITE, sentences
from trivium.tuner.verify.accuracy import error

LEAST_SHARE, MOST_BUCKETS = 0.9, 8


def batches(count, size, seed):
    """Each is padded to its longest sentence, as a tokeniser does it."""
    rows = sentences(count, seed)
    for start in range(0, count, size):
        chosen = rows[start : start + size]
        longest = max(row["input_ids"].shape[1] for row in chosen)
        yield {
            name: np.stack([np.pad(row[name][0], (0, longest - row[name].shape[1])) for row in chosen])
            for name in chosen[0]
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefer", default="npu")
    parser.add_argument("--sentences", type=int, default=300)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    path, feeds = SUITE["minilm"].path, list(batches(arguments.sentences, arguments.batch, arguments.seed))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRIVIUM_CACHE_DIR"] = cache
        start, answers, accelerated = time.perf_counter(), [], []
        with trivium.compile(path, emulate=True, prefer=arguments.prefer) as graph:
            for feed in feeds:
                answers.append(graph.run(feed)["last_hidden_state"])
                accelerated.append("cpu" not in graph.devices and len(graph.plan.subgraphs) == 1)
            seconds, statistics = time.perf_counter() - start, graph.statistics()
    reference = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    worst = max(
        error(answer, reference.run(None, feed)[0]) for answer, feed in zip(answers, feeds, strict=True)
    )
    buckets = [plan for plan in statistics.plans if plan.shapes is not None]
    share = np.mean(accelerated[len(feeds) // 2 :])
    emulated = " (emulated)" * any(device.emulated for device in statistics.devices.values())
    shapes = {feed["input_ids"].shape for feed in feeds}
    print(f"{len(feeds)} batches of {len(shapes)} shapes, in {seconds:.0f} s")
    print(f"As one subgraph on {arguments.prefer}{emulated}: {sum(accelerated)} batches")
    print(f"Of the second half: {share:.0%} (target: at least {LEAST_SHARE:.0%})")
    print(f"Buckets used: {len(buckets)} (target: at most {MOST_BUCKETS})")
    for plan in buckets:
        print(f"  {plan.shapes['input_ids']}: {plan.requests} batches")
    print(f"Largest error against onnxruntime: {worst:.1e}")
    raise SystemExit(0 if share >= LEAST_SHARE and len(buckets) <= MOST_BUCKETS else 1)


if __name__ == "__main__":
    main()
