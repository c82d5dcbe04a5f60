"""Load, check, fold and cut ONNX models."""
