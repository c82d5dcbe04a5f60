"""The chat and transcription examples, on small made-up models, against a loop around the reference."""

import io
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
from scipy.io import wavfile
from tokenizers import Tokenizer

from tests.decoders import HEAD, HEADS, VOCABULARY, decoder, looped
from tests.graphs import expected, normal, parse

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SPECIAL = "im_start im_end startoftranscript en transcribe notimestamps endoftext"


def tokenizer_file(folder):
    words = [f"<|{each}|>" for each in SPECIAL.split()]
    vocabulary = [*words, *(f"w{number}" for number in range(VOCABULARY - len(words)))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    description = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": word, **flags} for at, word in enumerate(words)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {w: at for at, w in enumerate(vocabulary)},
            "unk_token": "w0",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def greedy(model, prompt, extra, end, count=4):
    """The first few tokens of the answer."""
    feeds, made, masked = [{"input_ids": np.array([prompt]), **extra}], [], not extra
    while len(made) < count:
        if masked:
            feeds[-1]["attention_mask"] = np.ones((1, len(prompt) + len(made)), np.int64)
        if (token := int(looped(model, feeds)[0][-1][0, -1].argmax())) == end:
            break
        feeds, made = [*feeds, {"input_ids": np.array([[token]])}], [*made, token]
    assert made
    return made


def output_of(example, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    return capsys.readouterr().out.splitlines()


def test_chat(tmp_path, monkeypatch, capsys):
    model, tokenizer = decoder("group_query"), tokenizer_file(tmp_path)
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.setattr(sys, "stdin", io.StringIO("w1 w2\nw3\n"))
    first, second = output_of("chat.py", [tmp_path], monkeypatch, capsys)
    prompt = tokenizer.encode("<|im_start|>user\nw1 w2<|im_end|>\n<|im_start|>assistant\n").ids
    assert first.startswith(f"[cpu] {tokenizer.decode(greedy(model, prompt, {}, end=1))}")
    assert second.startswith("[cpu]")


def test_transcription(tmp_path, monkeypatch, capsys):
    name, model, tokenizer = (
        "past_key_values.0.encoder.key",
        decoder("concat", heard=True),
        tokenizer_file(tmp_path),
    )
    encoder = parse(
        f"""g (float[1, 80, 3000] input_features) => (float[1, {HEADS}, 6, {HEAD}] "{name}") {{
            a = ReduceMean <keepdims = 0> (input_features, axes)  b = MatMul(a, w)
            "{name}" = Reshape(b, shape) }}""",
        axes=np.array([2]),
        w=normal(80, HEADS * 6 * HEAD, scale=0.1),
        shape=np.array([1, HEADS, 6, HEAD]),
    )
    paths = [tmp_path / each for each in ("encoder.onnx", "decoder.onnx", "tokenizer.json", "tone.wav")]
    onnx.save(encoder, paths[0]), onnx.save(model, paths[1])
    tone = (8000 * np.sin(2 * np.pi * 1000 * np.arange(16_000) / 16_000)).astype(np.int16)
    wavfile.write(paths[3], 16_000, tone)
    features = runpy.run_path(str(EXAMPLES / "transcribe.py"))["log_mel"](tone / 2**15)
    assert features[0, :, 50].argmax() == 26  # The band of 1 kHz.
    wanted = greedy(model, [2, 3, 4, 5], expected(encoder, {"input_features": features}), end=6)
    (text,) = output_of("transcribe.py", paths, monkeypatch, capsys)
    assert text.startswith(tokenizer.decode(wanted))
