"""The benchmark suite: where each model comes from, and seeded inputs that resemble its real ones.

`python benchmarks/suite.py [NAME ...]` prepares the models, with an .npz of inputs beside each.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Inputs = dict[str, np.ndarray]


def folder() -> Path:
    """Where the models are kept: `$TRIVIUM_BENCHMARK_MODELS`, or else in the user's cache."""
    if chosen := os.environ.get("TRIVIUM_BENCHMARK_MODELS"):
        return Path(chosen).resolve()
    import platformdirs

    return platformdirs.user_cache_path("trivium-benchmarks")


@dataclass(frozen=True)
class Entry:
    name: str
    produce: Callable[[Path], None]
    """Writes the model to the given path."""
    draw: Callable[..., Inputs]
    quantised: bool = False

    @property
    def path(self) -> Path:
        """The model's file, which is fetched, exported or built on first use."""
        path = folder() / f"{self.name}.onnx"
        if not path.exists():
            print(f"Preparing {path}", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as staging:
                self.produce(Path(staging, path.name))
                Path(staging, path.name).replace(path)
        return path

    def inputs(self, seed: int = 0, **sizes: int) -> Inputs:
        """Inputs at batch 1. Each seed gives new values in the same shapes; text models take `length`."""
        return self.draw(np.random.default_rng(seed), **sizes)


def _published(repository: str, file: str) -> Callable[[Path], None]:
    def download(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, file), path)

    return download


def _exported(path: Path) -> None:
    script = Path(__file__).with_name("export.py")
    subprocess.run([export_python(path.stem), script, path.stem, path], check=True, stdout=sys.stderr)


def _built_by_genai(path: Path) -> None:
    """In 4 bits, as people deploy it. Its weights, tokenizer and settings go in a folder of their own."""
    target, builder = (
        folder() / path.stem,
        [export_python(path.stem), "-m", "onnxruntime_genai.models.builder"],
    )
    model = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "int4", "-e", "cpu"]
    places = ["-o", target, "-c", path.parent, "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *model, *places], check=True, stdout=sys.stderr)
    import onnx

    onnx.save(onnx.load(target / "model.onnx"), path)


def _from_silero(path: Path) -> None:
    """From its makers' package, which is only unpacked, since installing it would bring PyTorch."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "silero-vad", "-d", path.parent]
    subprocess.run(command, check=True, stdout=sys.stderr)
    with zipfile.ZipFile(next(path.parent.glob("*.whl"))) as wheel:
        path.write_bytes(wheel.read("silero_vad/data/silero_vad.onnx"))


def _no_inputs(random: np.random.Generator) -> Inputs:
    raise TypeError("this model is run step by step; see decoder.py")


def export_python(name: str) -> str:
    python = os.environ.get("TRIVIUM_EXPORT_PYTHON")
    if python is None and importlib.util.find_spec("torch") is None:
        raise SystemExit(
            f"{name} is exported with PyTorch, which is not installed. Run `pip install torch "
            "transformers onnxscript onnxruntime-genai`, or set TRIVIUM_EXPORT_PYTHON to a Python "
            "that has them."
        )
    return python or sys.executable


def _built(path: Path) -> None:
    from trivium.mobilenet import mobilenet_v2

    path.write_bytes(mobilenet_v2().SerializeToString())


def _texture(random: np.random.Generator, *shape: int) -> np.ndarray:
    """Noise of unit variance whose amplitude falls as 1/f over the last two axes, as a photograph's does."""
    frequency = np.hypot(np.fft.fftfreq(shape[-2])[:, None], np.fft.rfftfreq(shape[-1]))
    frequency[0, 0] = np.inf
    field = np.fft.irfft2(np.fft.rfft2(random.standard_normal(shape)) / frequency, shape[-2:])
    return field / field.std()


def _photograph(mean: tuple[float, ...], deviation: tuple[float, ...]) -> Callable[..., Inputs]:
    def draw(random: np.random.Generator) -> Inputs:
        brightness, colour = _texture(random, 1, 224, 224), _texture(random, 3, 224, 224)
        pixels = np.clip(0.45 + 0.22 * brightness + 0.08 * colour, 0, 1)
        normalised = (pixels - np.reshape(mean, (-1, 1, 1))) / np.reshape(deviation, (-1, 1, 1))
        return {"pixel_values": normalised[None].astype(np.float32)}

    return draw


def _spectrogram(random: np.random.Generator) -> Inputs:
    """Thirty seconds in Whisper's log-mel scale: syllables, more energy in low bands, a range of 2."""
    syllables = np.interp(np.arange(3000), np.arange(0, 3001, 12), random.standard_normal(251))
    level = np.linspace(0.3, -0.4, 80)[:, None] + 0.25 * syllables + 0.2 * _texture(random, 80, 3000)
    return {"input_features": np.maximum(level, level.max() - 2)[None].astype(np.float32)}


def _sentence(random: np.random.Generator, length: int = 128) -> Inputs:
    # BERT's words start at 1996, roughly in order of frequency, so log-uniform ranks follow Zipf's law.
    tokens = 1995 + np.exp(random.uniform(0, np.log(27_000), (1, length))).astype(np.int64)
    tokens[0, 0], tokens[0, -1] = 101, 102
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def _phonemes(random: np.random.Generator, length: int = 32) -> Inputs:
    """Made-up words in Piper's phoneme ids. Both noise scales are 0, which makes the speech repeatable."""
    pad, start, end, space = 0, 1, 2, 3
    consonants, vowels = (
        [15, 17, 19, 20, 23, 24, 25, 26, 28, 31, 32, 34, 35, 38],
        [21, 33, 39, 51, 59, 61, 74],
    )
    word = (consonants, vowels, consonants, vowels, consonants, [space])
    spoken = [start, *(random.choice(word[index % len(word)]) for index in range(length))]
    ids = np.array([[*(each for phoneme in spoken for each in (phoneme, pad)), end]], np.int64)
    return {
        "input": ids,
        "input_lengths": np.array([ids.shape[1]], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def _first_step(random: np.random.Generator, length: int = 5) -> Inputs:
    """A prompt for distilgpt2, with an empty key-value cache."""
    slots = [f"past_key_values.{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    return {
        "input_ids": random.integers(0, 50_000, (1, length)),
        "attention_mask": np.ones((1, length), np.int64),
        "position_ids": np.arange(length)[None],
        **{slot: np.zeros((1, 12, 0, 64), np.float32) for slot in slots},
    }


_imagenet = _photograph((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

SUITE = {
    entry.name: entry
    for entry in (
        Entry("resnet50", _exported, _imagenet),
        Entry("vit-base", _exported, _photograph((0.5,), (0.5,))),
        Entry("whisper-encoder", _exported, _spectrogram),
        Entry("minilm", _published(_MINILM, "onnx/model.onnx"), _sentence),
        Entry("minilm-int8", _published(_MINILM, "onnx/model_quantized.onnx"), _sentence, quantised=True),
        Entry("piper", _published("rhasspy/piper-voices", VOICE), _phonemes),
        Entry("mobilenetv2", _built, _imagenet),
    )
}
DECODER = Entry("distilgpt2", _exported, _first_step)
WITH_STATE = {
    entry.name: entry
    for entry in (
        Entry("smollm2", _built_by_genai, _no_inputs),
        DECODER,
        Entry("whisper-decoder", _exported, _no_inputs),
        Entry("whisper-cached-encoder", _exported, _spectrogram),
        Entry("silero-vad", _from_silero, _no_inputs),
    )
}


def manual() -> list[str]:
    """The sentences of the Python manual that comes with Python."""
    from pydoc_data.topics import topics

    paragraphs = [each for text in topics.values() for each in text.split("\n\n") if re.match("[A-Z]", each)]
    prose = {each for text in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", " ".join(text.split()))}
    return sorted(each for each in prose if each.endswith(".") and "**" not in each)


def sentences(count: int, seed: int = 0) -> list[Inputs]:
    """MiniLM's inputs for real sentences, one each."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    whole = manual()
    chosen = np.random.default_rng(seed).choice(whole, count, replace=count > len(whole))
    rows = [np.array([encode(str(each)).ids], np.int64) for each in chosen]
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(SUITE)}")
    for name in parser.parse_args().names or SUITE:
        if name not in SUITE:
            parser.error(f"{name} is not in the suite, which has {', '.join(SUITE)}")
        path = SUITE[name].path
        np.savez(path.with_suffix(".npz"), **SUITE[name].inputs())
        print(path)


if __name__ == "__main__":
    main()
