"""The engines that run subgraphs, behind one interface."""

# Hooks run before a fork in reverse order. This one holds threads out of the engines, so it must come after
# those of the layers above, which wait for such threads.
from trivium.providers import forks as forks
