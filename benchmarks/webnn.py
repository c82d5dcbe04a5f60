"""MobileNetV2 through the WebNN interface: built against ONNX, and eager against built."""

import numpy as np
from onnx import helper, numpy_helper

import harness
import trivium
from trivium.mobilenet import mobilenet_v2


def layers_of(model, constant):
    """The network as steps of plain data, so that replaying it costs about what straight code would."""
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    layers = []
    for node in model.graph.node:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        arrays = [weights[name] for name in node.input if name in weights]
        if node.op_type == "Conv":
            top, left, bottom, right = given["pads"]
            options = {
                "padding": [top, bottom, left, right],
                "strides": given["strides"],
                "groups": given["group"],
            }
            call = "conv2d", [constant(arrays[0])], {"bias": constant(arrays[1]), **options}
        elif node.op_type == "Clip":
            call = "clamp", [], {"min_value": float(arrays[0]), "max_value": float(arrays[1])}
        elif node.op_type == "Gemm":
            call = "gemm", [constant(arrays[0])], {"c": constant(arrays[1]), "b_transpose": True}
        elif node.op_type == "Flatten":
            call = "reshape", [[1, weights["head.classifier.weight"].shape[1]]], {}
        else:
            call = {"Add": "add", "GlobalAveragePool": "average_pool2d"}[node.op_type], [], {}
        reads = [name for name in node.input if name not in weights]
        layers.append((reads, node.output[0], *call))
    return layers


def network(operators, layers, image):
    """The logits, from a builder or from `context.eager`."""
    values = {"pixel_values": image}
    for reads, result, operator, arguments, options in layers:
        values[result] = getattr(operators, operator)(
            *[values[name] for name in reads], *arguments, **options
        )
    return values["logits"]


def measure(report, context, where, size, emulated=False):
    model = mobilenet_v2(size=size)
    image = np.random.default_rng(0).standard_normal((1, 3, size, size), np.float32)
    from_onnx = context.compile(model)
    builder = context.create_graph_builder()
    logits = network(builder, layers_of(model, builder.constant), builder.input("pixel_values", image.shape))
    built = builder.build({"logits": logits})
    layers = layers_of(model, context.create_constant_tensor)
    source, target = context.create_tensor(image.shape), context.create_tensor(logits.shape)

    def dispatched():
        context.write_tensor(source, image)
        context.dispatch(built, {"pixel_values": source}, {"logits": target})
        return context.read_tensor(target)

    def eager():
        context.write_tensor(source, image)
        return context.read_tensor(network(context.eager, layers, source))

    contenders = {
        "onnx": lambda: from_onnx.run({"pixel_values": image})["logits"],
        "built": lambda: built.run({"pixel_values": image})["logits"],
        "dispatched": dispatched,
        "eager": eager,
    }
    expected = contenders["onnx"]()
    worst = max(harness.error([call()], [expected]) for call in contenders.values())
    times = harness.interleave(contenders)

    def add(name, value, **target):
        report.add(f"{where}: {name}", value, emulated=emulated, **target)

    engines = [sorted({each.device.id for each in graph.plan.subgraphs}) for graph in (from_onnx, built)]
    add("largest error", worst, unit="", at_most=2e-4)
    add(
        "ONNX",
        harness.median(times["onnx"], 1e3),
        unit="ms",
        note=f"{size} × {size}; {', '.join(engines[0])}",
    )
    add(
        "built / ONNX", harness.ratio(times["built"], times["onnx"]), at_most=1.05, note=", ".join(engines[1])
    )
    add("write, dispatch and read / run", harness.ratio(times["dispatched"], times["built"]))
    add("eager / built", harness.ratio(times["eager"], times["built"]), at_most=1.3)


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--on", nargs="+", choices=["cpu", "gpu"], default=["cpu", "gpu"])
    arguments = parser.parse_args()
    report = harness.Report("WebNN", arguments.json)
    with harness.empty_cache():
        if "cpu" in arguments.on:
            measure(report, trivium.create_context(accelerated=False), "CPU", 224)
        gpu = next((each for each in trivium.devices(emulate=True) if each.provider == "wgpu"), None)
        if "gpu" in arguments.on and gpu is None:
            report.unmeasurable("GPU", "wgpu found no adapter")
        elif "gpu" in arguments.on:
            context = trivium.create_context(devices=[gpu.id], emulate=True)
            # At full size a stand-in would take minutes to tune, and would hide every overhead.
            measure(report, context, "GPU", 64 if gpu.emulated else 224, gpu.emulated)
    report.finish()


if __name__ == "__main__":
    main()
