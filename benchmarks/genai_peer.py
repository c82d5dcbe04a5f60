"""`python genai_peer.py FOLDER CACHED TURN`: for each line on stdin, the median seconds of TURN more tokens.

Needs `pip install onnxruntime-genai`, and not Trivium, so it can run in another environment.
"""

import os
import statistics
import sys
import time

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime_genai as genai

if __name__ == "__main__":
    model, (cached, turn) = genai.Model(sys.argv[1]), map(int, sys.argv[2:])
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=2 * cached, min_length=2 * cached, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.random.default_rng(0).integers(200, 5000, cached).astype(np.int32))
    for _ in sys.stdin:
        seconds = []
        for _ in range(turn):
            start = time.perf_counter()
            generator.generate_next_token()
            seconds.append(time.perf_counter() - start)
        print(statistics.median(seconds), flush=True)
