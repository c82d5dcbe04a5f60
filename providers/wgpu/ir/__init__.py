"""The intermediate form between ONNX operators and WGSL kernels."""
