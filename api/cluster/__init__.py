"""Trivium on Ray. Importing this package does not import Ray."""

from trivium.cluster.application import deployment
from trivium.cluster.predictor import Predictor
from trivium.cluster.runtime import connect
from trivium.cluster.shipping import share

__all__ = ["Predictor", "connect", "deployment", "share"]
