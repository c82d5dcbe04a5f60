"""The W3C WebNN interface in Python spelling: the graph builder, tensors and eager operations."""
