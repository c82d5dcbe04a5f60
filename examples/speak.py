"""Piper's own text-to-speech client, unchanged, on Trivium: `python examples/speak.py [TEXT [FILE.wav]]`.

Needs `pip install piper-tts 'trivium[hub]'`. The first run fetches a voice of 63 MB.
"""

import sys
import wave

from huggingface_hub import hf_hub_download
from piper import PiperVoice

import trivium

trivium.replace_onnxruntime()

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
text = sys.argv[1] if sys.argv[1:] else "One line changed, and this voice runs on Trivium."
path = sys.argv[2] if sys.argv[2:] else "speech.wav"

voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))
with wave.open(path, "wb") as file:
    voice.synthesize_wav(text, file)
print(f"Wrote {path}, computed on {voice.session.graph.devices}.")
