"""distilgpt2 with a growing key-value cache: the same tokens as onnxruntime, and no step that stalls."""

import statistics
import time

import numpy as np

import harness
import peers
import trivium
from suite import DECODER

PROMPTS = [[464, 3139, 286, 4881, 318], [7454, 2402, 257, 640], [15496]]


def generate(run, prompt, count):
    """The greedy continuation, and the seconds of each step."""
    feed, tokens, seconds = DECODER.inputs(), list(prompt), []
    slots = [name for name in feed if name.startswith("past")]
    new = prompt
    for _ in range(count):
        feed["input_ids"] = np.array([new], np.int64)
        feed["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        feed["position_ids"] = np.arange(len(tokens) - len(new), len(tokens), dtype=np.int64)[None]
        start = time.perf_counter()
        logits, *present = run(feed)
        seconds.append(time.perf_counter() - start)
        feed.update(zip(slots, present, strict=True))
        new = [int(logits[0, -1].argmax())]
        tokens += new
    return tokens, seconds


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--tokens", type=int, default=64, help="for each prompt")
    arguments = parser.parse_args()
    report = harness.Report(f"distilgpt2, {len(PROMPTS)} prompts, {arguments.tokens} tokens", arguments.json)
    try:
        path = DECODER.path
    except SystemExit as absence:
        report.unmeasurable("tokens that differ from onnxruntime's", str(absence))
        report.finish()

    with harness.empty_cache():
        session = trivium.InferenceSession(path)
        engines = {
            "trivium": lambda feed: session.run(None, feed),
            "onnxruntime": peers.plain_onnxruntime(path),
        }
        first = {name: generate(run, PROMPTS[0], 1)[1][0] for name, run in engines.items()}
        tokens, seconds = {name: [] for name in engines}, {name: [] for name in engines}
        for number, prompt in enumerate(PROMPTS):
            for name in sorted(engines, reverse=number % 2 == 1):
                time.sleep(harness.PAUSE)
                made, steps = generate(engines[name], prompt, arguments.tokens)
                tokens[name] += made
                seconds[name] += steps

    differing = sum(ours != theirs for ours, theirs in zip(*tokens.values(), strict=True))
    report.add("tokens that differ from onnxruntime's", differing, unit="", at_most=0)
    engine = " + ".join(each.device.label for each in session.graph.plan.subgraphs)
    note = f"{1e3 * statistics.median(seconds['trivium']):.1f} ms on {engine}"
    report.add("a step / onnxruntime's", harness.ratio(*seconds.values()), note=note)
    report.add("the longest step / onnxruntime's", max(seconds["trivium"]) / max(seconds["onnxruntime"]))
    report.add("the first call, which tunes", first["trivium"], unit="s")
    report.finish()


if __name__ == "__main__":
    main()
