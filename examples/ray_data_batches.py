"""Classify a dataset of images with Ray Data."""

import numpy as np

from trivium import cluster
from trivium.mobilenet import mobilenet_v2

cluster.connect()

import ray.data  # noqa: E402 - after `connect`, which chooses the settings of a local Ray

images = np.random.default_rng(0).standard_normal((20, 3, 32, 32), np.float32)
dataset = ray.data.from_items(
    [{"id": number, "pixel_values": image} for number, image in enumerate(images)], override_num_blocks=2
)

# A path would do where every node has the file. This model takes one image at a time, which is no obstacle.
model = cluster.share(mobilenet_v2(size=32, width=0.25))
predictions = dataset.map_batches(
    cluster.Predictor,
    fn_constructor_args=(model,),
    fn_constructor_kwargs={"budget": 0},
    batch_size=8,
    num_cpus=1,
    compute=ray.data.ActorPoolStrategy(size=1),
)
logits = {row["id"]: row["logits"] for row in predictions.take_all()}
print(f"classified {len(logits)} images; image 0 is of class {logits[0].argmax()}")
