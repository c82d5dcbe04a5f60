"""The WGSL functions that scalar code calls, and the choice of those that one shader needs."""

from __future__ import annotations

import re
from functools import cache

from trivium.providers.wgpu.routines import floats, formats, integers

LANES = "_x4"
"""Added to a routine's name, it names the same routine over `vec4` arguments."""

_CALL = re.compile(r"\b(\w+)\(")
_SIGNATURE = re.compile(r"^fn (\w+)\((.*)\) -> (\S+) \{", re.MULTILINE)


def prelude(shader: str) -> str:
    """The source of every routine that the shader calls, directly or not, and does not define."""
    defined = set(re.findall(r"\bfn (\w+)", shader))
    needed: dict[str, str] = {}

    def visit(text: str) -> None:
        for name in dict.fromkeys(_CALL.findall(text)):
            if name not in defined and (source := _sources().get(name)):
                defined.add(name)
                visit(source)
                needed[name] = source

    visit(shader)
    return "".join(f"{source}\n\n" for source in needed.values())


@cache
def _sources() -> dict[str, str]:
    sources: dict[str, str] = {}
    for module in (floats, formats, integers):
        for source in module.SOURCE.strip().split("\n\n"):
            (name, parameters, result), *_ = _SIGNATURE.findall(source)
            sources[name] = source
            sources[name + LANES] = _by_lane(name, parameters, result)
    return sources


def _by_lane(name: str, parameters: str, result: str) -> str:
    typed = re.findall(r"(\w+): ([^,]+)", parameters)
    signature = ", ".join(f"{parameter}: vec4<{kind}>" for parameter, kind in typed)
    calls = (f"{name}({', '.join(f'{parameter}.{lane}' for parameter, _ in typed)})" for lane in "xyzw")
    return f"fn {name}{LANES}({signature}) -> vec4<{result}> {{\n  return vec4({', '.join(calls)});\n}}"
