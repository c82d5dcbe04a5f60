"""Kernel families: pure functions from a fused stage and a variant to WGSL."""
