"""What a model carries from one step to the next: which tensors, how they start, and which only grow."""
