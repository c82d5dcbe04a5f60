"""Use a large model where it is wholly accelerated, and a small one everywhere else."""

import numpy as np

import trivium


def blur(context, size):
    """Stands for a model that is costly to fetch and to run, the more so the larger `size` is."""
    builder = context.create_graph_builder()
    filter = builder.constant(np.full((3, 1, size, size), 1 / size**2, np.float32))
    image = builder.input("image", [1, 3, 64, 64])
    blurred = builder.conv2d(image, filter, groups=3, padding=[size // 2] * 4, label="blur")
    return builder.build({"blurred": blurred})


def choose(context):
    # Both of these are known before anything is fetched.
    if context.accelerated and any(
        "float32" in context.op_support_limits(device)["conv2d"]["input"]["data_types"]
        for device in context.devices
        if device.kind != "cpu"
    ):
        # Only the graph can tell whether every operation, at its real size, got onto the accelerator.
        graph = blur(context, 9)
        if "cpu" not in graph.devices:
            return "large", graph
        print(
            "left on the CPU:", [name for name, kind in graph.device_for_operations.items() if kind == "cpu"]
        )
        graph.destroy()
    return "small", blur(context, 3)


name, graph = choose(trivium.create_context(prefer="gpu"))
blurred = graph.run({"image": np.ones((1, 3, 64, 64), np.float32)})["blurred"]
print(f"the {name} model on {graph.devices}; its centre pixel is {blurred[0, 0, 32, 32]:.2f}")
