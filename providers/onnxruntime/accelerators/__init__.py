"""onnxruntime's execution providers other than the CPU's: CUDA, TensorRT, DirectML, Core ML, QNN and more."""
