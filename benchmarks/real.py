"""Real inputs for the suite's models: photographs, prose and synthesised speech.

Each function gives inputs to tune on or, with `fresh`, inputs from other pictures and other sentences.

The photographs are those of Debian's `mate-backgrounds` (scenes) and `tuxpaint-stamps-default` (animals and
things, cut out). `$TRIVIUM_BENCHMARK_SHARE` stands for /usr/share if the packages are only unpacked.
"""

import itertools
import os
import re
import runpy
from functools import cache, partial
from pathlib import Path

import numpy as np

import suite

_SIDE = 224
_TOKENS = 128
_RATE = 16_000


def photographs(mean, deviation, count, fresh=False):
    """Three in four show an animal or a thing in front of a scene, and the rest a part of a scene alone."""
    from PIL import Image

    share = Path(os.environ.get("TRIVIUM_BENCHMARK_SHARE", "/usr/share"))
    stamps = (share / "tuxpaint/stamps").rglob("*.png")
    things = [x for x in stamps if x.stat().st_size > 20_000 and not {"cartoon", "symbols"} & set(x.parts)]
    scenes = list((share / "backgrounds/mate/nature").glob("*.jpg"))
    if not (things and scenes):
        raise SystemExit(
            "There are no photographs. Run `apt install mate-backgrounds tuxpaint-stamps-default`."
        )
    things, scenes = sorted(things)[fresh::2], [Image.open(each) for each in sorted(scenes)[fresh::2]]
    random, feeds = np.random.default_rng(int(fresh)), []
    for number, index in enumerate(np.resize(random.permutation(len(things)), count)):
        scene = scenes[random.integers(len(scenes))]
        side = int(min(scene.size) * random.uniform(0.4, 1))
        left, top = (random.integers(size - side + 1) for size in scene.size)
        picture = scene.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side)).convert("RGB")
        if number % 4 != 3:
            thing = Image.open(things[index]).convert("RGBA")
            factor = _SIDE * random.uniform(0.7, 1) / max(thing.size)
            thing = thing.resize([max(1, int(size * factor)) for size in thing.size])
            picture.paste(thing, [int(random.integers(_SIDE - size + 1)) for size in thing.size], thing)
        pixels = (np.asarray(picture) / 255 - mean) / deviation
        feeds.append({"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return feeds


def prose(count, fresh=False):
    """Passages of 128 tokens from the Python manual."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.padding = None
    encode, start, end = tokenizer.compile().encode, 101, 102
    tokens = [token for sentence in _sentences(fresh) for token in encode(sentence).ids[1:-1]]
    passages = np.resize(tokens, (count, _TOKENS - 2))
    rows = [np.array([[start, *passage, end]], np.int64) for passage in passages]
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in rows
    ]


def speech(count, fresh=False):
    """Whisper's features for 10 to 30 seconds of the Python manual, read by Piper."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice
    from scipy.signal import resample_poly

    log_mel = runpy.run_path(str(Path(__file__).parents[1] / "examples/transcribe.py"))["log_mel"]
    config = hf_hub_download("rhasspy/piper-voices", f"{suite.VOICE}.json")
    voice = PiperVoice.load(suite.SUITE["piper"].path, config)
    sentences, random, feeds = itertools.cycle(_sentences(fresh)), np.random.default_rng(int(fresh)), []
    for seconds in random.uniform(10, 30, count):
        sound = np.zeros(0)
        while len(sound) < seconds * _RATE:
            for chunk in voice.synthesize(next(sentences)):
                sound = np.append(sound, resample_poly(chunk.audio_float_array, _RATE, chunk.sample_rate))
        feeds.append({"input_features": log_mel(sound * random.uniform(0.2, 1))})
    return feeds


_DRAW = {
    "resnet50": partial(photographs, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "vit-base": partial(photographs, 0.5, 0.5),
    "minilm": prose,
    "whisper-encoder": speech,
}
MODELS = tuple(_DRAW)


def inputs(name, count, fresh=False):
    """They are made once, and kept beside the models."""
    path = suite.folder() / f"{name}.{'fresh' if fresh else 'samples'}.{count}.npz"
    if not path.exists():
        feeds = _DRAW[name](count, fresh)
        np.savez(path, **{key: np.stack([feed[key] for feed in feeds]) for key in feeds[0]})
    with np.load(path) as stacked:
        return [dict(zip(stacked, values, strict=True)) for values in zip(*stacked.values(), strict=True)]


@cache
def _sentences(fresh):
    whole = [each for each in suite.manual() if re.fullmatch(r"[\w ,.’;:()-]{20,300}", each)]
    return [str(each) for each in np.random.default_rng(0).permutation(whole)[fresh::2]]
