"""The one-line swap, for libraries that make their own sessions."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from trivium.graph.errors import DataError
from trivium.onnxruntime.session import InferenceSession
from trivium.options import NAMES
from trivium.providers.onnxruntime import engine

_NAME = "InferenceSession"


def replace_onnxruntime(**options: Any) -> type[InferenceSession]:
    """Make `onnxruntime.InferenceSession` Trivium's, for the rest of the process, and return the class.

    The options are those of `trivium.compile`, and hold for every session made from now on. Modules that
    have already said `from onnxruntime import InferenceSession` get the new class too.
    """
    if unknown := sorted(options.keys() - NAMES):
        raise DataError(f"{unknown[0]!r} is not an option. Choose from {', '.join(sorted(NAMES))}.")
    replacement: Any = InferenceSession
    if options:
        members = {"_defaults": options, "__module__": __name__, "__doc__": InferenceSession.__doc__}
        replacement = type(_NAME, (InferenceSession,), members)
    onnxruntime = engine.load()
    replaced = onnxruntime.InferenceSession
    for name, module in list(sys.modules.items()):
        # Trivium and the engine's own bindings go on needing the classes that they have.
        is_client = name.partition(".")[0] != "trivium" and not name.startswith("onnxruntime.capi")
        if is_client and isinstance(module, ModuleType):
            # Going through `getattr` or `vars` would make a lazy module load itself.
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get(_NAME) is replaced:
                namespace[_NAME] = replacement
    return replacement
