"""English speech to text with Whisper: `python examples/transcribe.py ENCODER DECODER TOKENIZER FILE.wav`.

The encoder gives the decoder's cross-attention cache, which is handed over once and then stays on the
decoder's device. docs/streams.md has the commands that export both. The file is 16-bit sound, of which the
first 30 seconds are heard. Needs `pip install scipy tokenizers`.
"""

import sys

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly
from tokenizers import Tokenizer

import trivium

RATE, WINDOW, HOP, BANDS, FRAMES = 16_000, 400, 160, 80, 3000
START, LONGEST_TEXT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"), 224


def log_mel(sound):
    """Whisper's features, for sound at 16 kHz."""
    padded = np.pad(sound[: FRAMES * HOP], (0, max(0, FRAMES * HOP - len(sound))))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(padded, WINDOW // 2, "reflect"), WINDOW)
    power = np.abs(np.fft.rfft(frames[::HOP][:FRAMES] * np.hanning(WINDOW + 1)[:-1])) ** 2
    # Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz, triangles = np.fft.rfftfreq(WINDOW, 1 / RATE), np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = np.array([np.interp(hertz, each, (0, 2 / (each[2] - each[0]), 0)) for each in triangles])
    level = np.log10(np.maximum(filters @ power.T, 1e-10))
    return ((np.maximum(level, level.max() - 8) + 4) / 4)[None].astype(np.float32)


def transcribe(encoder, decoder, tokenizer, sound):
    heard = encoder.run({"input_features": log_mel(sound)})
    feed, text = heard | {"input_ids": [[tokenizer.token_to_id(each) for each in START]]}, []
    with decoder.stream(last_position=True) as stream:
        while len(text) < LONGEST_TEXT:
            token = int(stream.run(feed)["logits"][0, -1].argmax())
            if token == tokenizer.token_to_id("<|endoftext|>"):
                break
            feed, text = {"input_ids": [[token]]}, [*text, token]
    return tokenizer.decode(text).strip()


if __name__ == "__main__":
    graphs = [trivium.compile(path, background=True) for path in sys.argv[1:3]]
    rate, samples = wavfile.read(sys.argv[4])
    mono = samples.reshape(len(samples), -1).mean(axis=1) / 2**15
    print(transcribe(*graphs, Tokenizer.from_file(sys.argv[3]).compile(), resample_poly(mono, RATE, rate)))
