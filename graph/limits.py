"""The limits that keep a small or damaged file from exhausting time or memory."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

NODES = 1_000_000
"""Nodes in a model, counting bodies, once its functions are inlined."""
NESTING = 24
"""Bodies and function calls inside one another."""
RANK = 64
"""Dimensions of a tensor, which is numpy's limit too."""
INLINED_BYTES = 1 * GIB
"""What inlining functions may add to a model."""
COMPUTED_CONSTANT_BYTES = 2 * GIB
"""Constants that the file describes rather than stores, such as sparse tensors or `ConstantOfShape`s."""
GROWTH = 65_536
"""How many times its weights and declared inputs one tensor of a model may be, beyond that."""
FOLDED_GROWTH_BYTES = 4 * MIB
"""How much larger than its operands a folded result may be. A larger one is left to the engines."""
FOLDED_TOTAL_BYTES = 256 * MIB
"""What one folding pass may allocate for results other than shapes. The rest is left to the engines."""
