"""Fixtures for the tests of onnxruntime's interface."""

import sys

import onnxruntime
import pytest


@pytest.fixture
def swappable(monkeypatch):
    """Undoes `replace_onnxruntime` after the test."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("InferenceSession") is onnxruntime.InferenceSession:
            monkeypatch.setattr(module, "InferenceSession", onnxruntime.InferenceSession)
