"""Which open sizes have independent rows or can be padded, and how to pad, merge and cut back."""

from trivium.graph.padding.analysis import OpenAxis
from trivium.graph.padding.requests import Padding

__all__ = ["OpenAxis", "Padding"]
