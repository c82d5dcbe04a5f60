"""Serve a model with Ray Serve, and call it from Python and over HTTP."""

import json
import os
import urllib.request

import numpy as np

from trivium import cluster
from trivium.mobilenet import mobilenet_v2

cluster.connect()

from ray import serve  # noqa: E402 - after `connect`, which chooses the settings of a local Ray

port = int(os.environ.get("PORT", "8000"))
serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
model = cluster.share(mobilenet_v2(size=32, width=0.25))
handle = serve.run(cluster.deployment(model, name="mobilenet", budget=0))

image = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
logits = handle.run.remote({"pixel_values": image}).result()["logits"]
print("through the handle: class", logits.argmax())

tensor = {"name": "pixel_values", "datatype": "FP32", "shape": image.shape, "data": image.ravel().tolist()}
url = f"http://127.0.0.1:{port}/v2/models/mobilenet/infer"
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
with direct.open(url, json.dumps({"inputs": [tensor]}).encode()) as response:
    served = json.load(response)["outputs"][0]["data"]
print("over HTTP: class", np.argmax(served))

serve.shutdown()
