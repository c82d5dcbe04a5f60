"""Trivium behind the interface of onnxruntime."""
