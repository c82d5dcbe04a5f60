"""Returns freed memory to the system, which allocators are slow to do by themselves."""

import ctypes
import gc
import sys

from trivium.graph.model import Model
from trivium.graph.weights import release_pages


def return_memory(source: Model) -> None:
    """Give back what discarded programs of this model held, and the pages of its file."""
    gc.collect()
    release_pages(source)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
