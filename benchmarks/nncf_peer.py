"""Quantise a model as NNCF does by default: `python benchmarks/nncf_peer.py MODEL SAMPLES.npz OUTPUT.xml`.

Needs `pip install nncf openvino`, and not Trivium, so it can run in another environment.
"""

import os
import sys

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("NNCF_CI", "1")  # NNCF's own switch for its telemetry.

import nncf
import numpy as np
import openvino

if __name__ == "__main__":
    source, samples, target = sys.argv[1:]
    with np.load(samples) as stacked:
        feeds = [dict(zip(stacked, values, strict=True)) for values in zip(*stacked.values(), strict=True)]
    model = openvino.Core().read_model(source)
    model.reshape({name: value.shape for name, value in feeds[0].items()})
    # Its guide asks for this setting on any model with attention.
    has_attention = any(node.get_type_name() == "Softmax" for node in model.get_ops())
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    quantised = nncf.quantize(model, nncf.Dataset(feeds[:32]), model_type=kind)
    openvino.save_model(quantised, target, compress_to_fp16=False)
