"""Draw a frame, find its edges with a graph, and count them: one submit, and no pixel leaves the GPU."""

import numpy as np
import wgpu

import trivium

SIZE = 64
DRAW = """
@group(0) @binding(0) var<storage, read> side: u32;
@group(0) @binding(1) var<storage, read_write> frame: array<f32>;
@compute @workgroup_size(8, 8) fn main(@builtin(global_invocation_id) at: vec3u) {
    frame[at.y * 64 + at.x] = f32(all(at.xy >= vec2u(8)) && all(at.xy < vec2u(8 + side)));
}"""
COUNT = """
@group(0) @binding(0) var<storage, read> edges: array<f32>;
@group(0) @binding(1) var<storage, read_write> count: atomic<u32>;
@compute @workgroup_size(8, 8) fn main(@builtin(global_invocation_id) at: vec3u) {
    if (edges[at.y * 64 + at.x] > 0.5) { atomicAdd(&count, 1u); }
}"""

device = wgpu.gpu.request_adapter_sync().request_device_sync()
usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
side, pixels, count = (device.create_buffer(size=size, usage=usage) for size in (4, 4 * SIZE * SIZE, 4))


def compute_pass(code, *buffers):
    """A function that adds the shader to a command encoder."""
    stage = {"module": device.create_shader_module(code=code), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    entries = [{"binding": slot, "resource": {"buffer": buffer}} for slot, buffer in enumerate(buffers)]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def record(encoder):
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(SIZE // 8, SIZE // 8)
        compute.end()

    return record


context = trivium.create_context(gpu_device=device, devices=["wgpu"])
builder = context.create_graph_builder()
laplacian = builder.constant([[[[0.0, -1, 0], [-1, 4, -1], [0, -1, 0]]]])
response = builder.conv2d(builder.input("frame", [1, 1, SIZE, SIZE]), laplacian, padding=[1, 1, 1, 1])
graph = builder.build({"edges": builder.relu(response)})
print("running on", context.devices[0].label)

frame, edges = context.wrap_buffer(pixels, [1, 1, SIZE, SIZE]), context.create_tensor([1, 1, SIZE, SIZE])
draw, count_edges = compute_pass(DRAW, side, pixels), compute_pass(COUNT, edges.gpu_buffer, count)

for length in (10, 20, 30):
    device.queue.write_buffer(side, 0, np.array([length], np.uint32))
    encoder = device.create_command_encoder()
    encoder.clear_buffer(count)
    draw(encoder)
    context.dispatch(graph, {"frame": frame}, {"edges": edges}, encoder=encoder)
    count_edges(encoder)
    device.queue.submit([encoder.finish()])
    print(f"a square of side {length} has {device.queue.read_buffer(count).cast('I')[0]} edge pixels")
