"""Gives a float32 model's products and convolutions fewer bits: `recipe` says how, and `rewrite` does it."""
