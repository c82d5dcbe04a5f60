"""A chat with a decoder whose cache stays on its device: `python examples/chat.py FOLDER`.

FOLDER has the `model.onnx` and `tokenizer.json` of a model that is prompted in ChatML, such as SmolLM2.
docs/streams.md has the command that exports it. Needs `pip install tokenizers`.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import trivium

LONGEST_REPLY = 200
folder = Path(sys.argv[1])
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
end, length, opening = tokenizer.token_to_id("<|im_end|>"), 0, ""

with trivium.compile(folder / "model.onnx") as graph, graph.stream(last_position=True) as stream:
    for line in sys.stdin:
        # The cache has all that was said before, so only what is new is read.
        prompt = f"{opening}<|im_start|>user\n{line.strip()}<|im_end|>\n<|im_start|>assistant\n"
        new, reply, opening = tokenizer.encode(prompt).ids, [], "<|im_end|>\n"
        while True:
            length += len(new)
            logits = stream.run({"input_ids": [new], "attention_mask": np.ones((1, length), np.int64)})[
                "logits"
            ]
            new = [int(logits[0, -1].argmax())]
            if new == [end] or len(reply) == LONGEST_REPLY:
                break
            reply += new
        print(f"[{', '.join(graph.devices)}] {tokenizer.decode(reply)}", flush=True)
