"""Every tensor's sizes as expressions of the inputs' open sizes."""

from trivium.graph.symbolic.expressions import Expression, Size, Symbol, evaluate
from trivium.graph.symbolic.inference import infer_sizes
from trivium.graph.symbolic.sizes import Condition, Lengths, Obstacle, Sizes

__all__ = [
    "Condition",
    "Expression",
    "Lengths",
    "Obstacle",
    "Size",
    "Sizes",
    "Symbol",
    "evaluate",
    "infer_sizes",
]
