"""Run one model on Ray: as replicas for throughput, and as stages for a model too large for one node."""

import numpy as np

import trivium
from trivium.mobilenet import mobilenet_v2

model = mobilenet_v2(size=32, width=0.25)
random = np.random.default_rng(0)
requests = [{"pixel_values": random.standard_normal((1, 3, 32, 32), np.float32)} for _ in range(50)]

# This joins the current Ray, or starts a local one. `budget=0` skips the race, to start sooner.
with trivium.distribute(model, replicas=2, budget=0) as graph:
    classes = [int(outputs["logits"].argmax()) for outputs in graph.map(requests)]
    for worker in graph.workers:
        print(f"{worker.name} answered {worker.requests} requests on {worker.devices}")

with trivium.distribute(model, stages=2, budget=0) as graph:
    staged = [int(outputs["logits"].argmax()) for outputs in graph.map(requests)]
    for worker in graph.workers:
        print(f"{worker.name} holds {worker.weight_bytes:,} bytes of weights")

print("the answers agree:", classes == staged)
