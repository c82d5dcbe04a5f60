"""Finds onnxruntime's builds. All of them install into one folder, where the last overwrites the others."""

from __future__ import annotations

import importlib.util
import warnings
from functools import cache
from pathlib import Path

from trivium.providers.interface import Missing

_PLAIN = "onnxruntime"


@cache
def clashes() -> tuple[Missing, ...]:
    """Warns too, since the user would otherwise learn of it only as a GPU that has gone."""
    builds = installed()
    if len(builds) < 2:
        return ()
    cause = f"{' and '.join(builds)} are installed in one folder, and have overwritten each other's files"
    warnings.warn(f"{cause}. {repair()}", RuntimeWarning, stacklevel=2)
    return (Missing(_wanted(builds), cause, repair()),)


def repair() -> str:
    """The command that leaves one whole build. Uninstalling any of them takes the others' files too."""
    builds = installed()
    if not builds:
        return f"Run: pip install {_PLAIN}"
    wanted = _wanted(builds)
    return f"Run: pip uninstall -y {' '.join(builds)} && pip install {wanted}=={builds[wanted]}"


def installed() -> dict[str, str]:
    """The version of each distribution that lays claim to the package, by its name."""
    spec = importlib.util.find_spec(_PLAIN)
    folders = [Path(each).parent for each in (spec and spec.submodule_search_locations) or ()]
    builds = {}
    for record in sorted(record for folder in folders for record in folder.glob("o*.dist-info/RECORD")):
        name, _, version = record.parent.name.removesuffix(".dist-info").partition("-")
        if name.startswith((_PLAIN, "ort_")) and b"\nonnxruntime/capi/" in record.read_bytes():
            builds[name.replace("_", "-")] = version
    return builds


def _wanted(builds: dict[str, str]) -> str:
    """Nobody installs another build by accident, whereas many packages bring the plain one."""
    return next((name for name in builds if name != _PLAIN), _PLAIN)
