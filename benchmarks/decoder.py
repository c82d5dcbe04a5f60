"""Models with state, as streams: their answers on wgpu, and SmolLM2's speed and memory on wgpu and the CPU.

Logits are compared on fixed tokens, since correct engines' greedy choices soon part.
"""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import gpu
import harness
import peers
import suite
import trivium
from suite import WITH_STATE

PARTS = ("answers", "gpu", "cpu")
PROMPT, CACHED, TURN = 22, 2000, 8
"""A prompt's tokens, those in the cache for the CPU's race, and those that an engine makes in a turn."""


class Loop:
    """What users write around a session: the cache goes out with each step, and comes back in."""

    def __init__(self, run, model):
        """`run` maps named inputs to the list of outputs."""
        self._run, self._model, self._state = run, model, {}

    def run(self, feed):
        model = self._model
        state = self._state or {name: np.zeros(model.empty, np.float32) for name in model.caches}
        state |= {name: value for name, value in feed.items() if name.startswith("past")}
        logits, *present = self._run(feed | state)
        self._state = state | dict(zip(model.caches, present, strict=True))
        return {"logits": logits}

    def reset(self):
        self._state = {}


class SharedBuffer:
    """onnxruntime with one buffer for each cache's past and present."""

    def __init__(self, session, model, capacity):
        self._session, self._binding = session, session.io_binding()
        self._binding.bind_output("logits")
        shape = (*model.empty[:2], capacity, model.empty[3])
        self._rooms = [np.zeros(shape, np.float32) for _ in model.caches]
        for name, room in zip(model.caches, self._rooms, strict=True):
            value = onnxruntime.OrtValue.ortvalue_from_numpy(room)
            self._binding.bind_ortvalue_input(name, value)
            self._binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)

    def run(self, feed):
        for name, value in feed.items():
            self._binding.bind_cpu_input(name, value)
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        return {"logits": self._binding.get_outputs()[0].numpy()}


class Decoder:
    def __init__(self, name, heads):
        self.name, self.path, self.empty = name, WITH_STATE[name].path, (1, heads, 0, 64)
        self._inputs = [each.name for each in onnx.load(self.path).graph.input]
        self.caches = [name for name in self._inputs if name.startswith("past") and "encoder" not in name]

    def steps(self, lengths):
        """The inputs of steps that add so many fixed tokens each."""
        random, total = np.random.default_rng(0), 0
        for length in lengths:
            feed = {
                "input_ids": random.integers(200, 5000, (1, length)),
                "attention_mask": np.ones((1, total + length), np.int64),
                "position_ids": np.arange(total, total + length)[None],
            }
            total += length
            yield {name: value for name, value in feed.items() if name in self._inputs}

    def exact(self):
        """Unoptimised, and with none of the rounding that the file permits."""
        model, options = onnx.load(self.path), onnxruntime.SessionOptions()
        for attribute in (each for node in model.graph.node for each in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 0
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return lambda feed: session.run(None, feed)


def on_wgpu(path):
    return trivium.compile(path, emulate=True, prefer="wgpu")


def measure_answers(add, model, first):
    """`first` is what the first step has besides its tokens."""
    feeds = list(model.steps([9, *[1] * 6]))
    feeds[0] |= first
    exact, plain = Loop(model.exact(), model), Loop(peers.plain_onnxruntime(model.path), model)
    ours, theirs, whole = [], [], 0
    with on_wgpu(model.path) as graph, graph.stream() as stream:
        for feed in feeds:
            wanted = [exact.run(feed)["logits"]]
            ours.append(harness.error(stream.run(feed), wanted))
            theirs.append(harness.error(plain.run(feed), wanted))
            whole += [each.device.provider for each in graph.plan.subgraphs] == ["wgpu"]
    add(f"{model.name}: steps as one wgpu subgraph", whole, unit="", at_least=len(feeds))
    note = f"onnxruntime's is {max(theirs):.1e}"
    add(f"{model.name}: error", max(ours), unit="", at_most=max(1e-4, *theirs), note=note)


def heard():
    entry = WITH_STATE["whisper-cached-encoder"]
    session = onnxruntime.InferenceSession(entry.path)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, entry.inputs()), strict=True))


def measure_voice_activity(report):
    path, state = WITH_STATE["silero-vad"].path, np.zeros((2, 1, 128), np.float32)
    plain, ours, theirs = peers.plain_onnxruntime(path), [], []
    sound = np.sin(np.arange(576 * 50) ** 1.2 / 50) * np.random.default_rng(0).uniform(0, 0.5, 576 * 50)
    with trivium.compile(path) as graph, graph.stream() as stream:
        for chunk in sound.astype(np.float32).reshape(-1, 1, 576):
            feed = {"input": chunk, "sr": np.array(16_000)}
            odds, state = plain(feed | {"state": state})
            ours.append(stream.run(feed)["output"])
            theirs.append(odds)
    report.add(
        "silero-vad: error", harness.error([np.array(ours)], [np.array(theirs)]), unit="", at_most=1e-4
    )


def stepping(engine, feeds):
    """A call that takes the engine's next step."""
    return lambda: engine.run(next(feeds))


def measure_gpu(add, model, rounds):
    peer = Loop(gpu.webgpu_peer(model.path), model)
    with gpu.device_bytes() as on_device, on_wgpu(model.path) as graph:
        engines = {"trivium": graph.stream(), "peer": peer}

        def reading(engine):
            def prompt():
                engine.reset()
                engine.run(next(model.steps([PROMPT])))

            return prompt

        prompts = harness.interleave({n: reading(each) for n, each in engines.items()}, rounds, 0, calls=1)
        feeds = {name: model.steps([PROMPT, *[1] * 10_000]) for name in engines}
        for each in feeds.values():
            next(each)
        tokens = harness.interleave({n: stepping(each, feeds[n]) for n, each in engines.items()}, rounds, 0)
        used = on_device()
    for what, times, least in (("token", tokens, 2), ("prompt", prompts, 1.5)):
        note = " against ".join(f"{1e3 * np.median(each):,.0f} ms" for each in times.values())
        ratio = harness.ratio(times["peer"], times["trivium"])
        add(f"{model.name}: speed-up on a {what}", ratio, at_least=least, note=note)
    needed = model.path.stat().st_size + len(model.caches) * 4 * model.empty[1] * model.empty[3] * 256
    note = f"{used / 1e6:.0f} MB against {needed / 1e6:.0f} MB, with room for 256 positions"
    add(f"{model.name}: device memory / weights and cache", used / needed, at_most=1.25, note=note)


class Genai:
    """onnxruntime-genai, in the Python that exported the model."""

    def __init__(self, model):
        command = [suite.export_python(model.name), Path(__file__).with_name("genai_peer.py")]
        arguments = [model.path.with_suffix(""), str(CACHED), str(TURN)]
        self.process = subprocess.Popen(
            [*command, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.turn()

    def turn(self):
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def measure_cpu(report, model, rounds):
    session, capacity = onnxruntime.InferenceSession(model.path), CACHED + TURN * (rounds + 2)
    graph, swapped = trivium.compile(model.path), trivium.InferenceSession(model.path)
    engines = {
        "a stream": graph.stream(last_position=True),
        "a shared buffer, on Trivium": SharedBuffer(swapped, model, capacity),
        "a shared buffer": SharedBuffer(session, model, capacity),
        "a plain loop": Loop(lambda feed: session.run(None, feed), model),
    }

    def turn_of(engine):
        step = stepping(engine, model.steps([CACHED // 4] * 4 + [1] * (capacity - CACHED)))

        def turn():
            seconds = []
            for _ in range(TURN):
                start = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - start)
            return np.median(seconds)

        turn()
        return turn

    genai = Genai(model)
    with genai.process:
        turns = {name: turn_of(each) for name, each in engines.items()} | {"onnxruntime-genai": genai.turn}
        times = {name: [] for name in turns}
        keeping = {name: lambda name=name: times[name].append(turns[name]()) for name in turns}
        harness.interleave(keeping, rounds, 0, calls=1, warm_up=False)
    for name, each in times.items():
        report.add(
            f"{model.name}: a token after {CACHED:,}, with {name}", harness.median(each, 1e3), unit="ms"
        )
    best = min(("a shared buffer", "onnxruntime-genai"), key=lambda name: np.median(times[name]))
    for peer, least in ((best, 0.95), ("a plain loop", 1.2)):
        report.add(f"speed-up over {peer}", harness.ratio(times[peer], times["a stream"]), at_least=least)


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    report, smollm2 = harness.Report("Models with state", arguments.json), Decoder("smollm2", 3)
    emulated = gpu.first_device(report).emulated

    def add(*figure, **more):
        report.add(*figure, **more, emulated=emulated)

    with harness.empty_cache():
        if "answers" in arguments.parts:
            measure_answers(add, smollm2, {})
            measure_answers(add, Decoder("distilgpt2", 12), {})
            measure_answers(add, Decoder("whisper-decoder", 6), heard())
            measure_voice_activity(report)
        if "gpu" in arguments.parts and gpu.peer_starts():
            measure_gpu(add, smollm2, arguments.rounds)
        elif "gpu" in arguments.parts:
            report.unmeasurable("smollm2: speed-up on wgpu", gpu.NO_PEER)
        if "cpu" in arguments.parts:
            measure_cpu(report, smollm2, 3 * arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
