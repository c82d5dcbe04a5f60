"""The stand-in computes correctly in a user's own process, where no test setting helps it."""

import os
import subprocess
import sys

MISH = """
import numpy as np, onnx.parser, trivium
model = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 18]> g (float[64] x) => (float[64] y) { y = Mish(x) }'
)
x = np.linspace(-4, 4, 64, dtype=np.float32)
graph = trivium.compile(model, emulate=True, devices=["wgpu"], budget=0)
np.testing.assert_allclose(graph.run({"x": x})["y"], x * np.tanh(np.log1p(np.exp(x))), atol=1e-5)
"""


def test_a_shader_that_old_lavapipe_miscompiles_with_avx512(gpu, cache_dir):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GALLIUM_")}
    done = subprocess.run([sys.executable, "-c", MISH], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
