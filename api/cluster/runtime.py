"""Joins the current Ray, or starts a local one that talks to nothing beyond this machine."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import logging
import os
import shutil
import site
import socket
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.profiles.cache import Cache

logger = logging.getLogger(__name__)

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this is what keeps Ray on loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_CONSTANTS = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
"""Where Ray keeps the last two variables, which it reads only on import."""
_TOKEN, _TOKEN_VARIABLE = Path(".ray", "auth_token"), "RAY_AUTH_TOKEN_PATH"
"""A process reads Ray's token once. So every Ray that it starts must have the same one: the user's own or,
if there is none, the one that Ray makes in the private home."""
_ANSWER_SECONDS = 10.0

_lock = threading.Lock()


def require(purpose: str, *packages: str, extra: str = "ray") -> None:
    """Raise `UnsupportedError` unless these packages of the extra are installed."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(
            f"{purpose} needs {' and '.join(missing)}, which this Python lacks. "
            f"Run `pip install 'trivium[{extra}]'`"
            + ("." if extra == "ray" else ", which trivium[ray] includes.")
        )


def connect(**local: Any) -> None:
    """Join the current Ray, or start a local one, which lasts until this process ends.

    The current Ray is the one that this process is connected to, else the one that `RAY_ADDRESS` names, else
    the one that `ray start` runs on this machine. A local one listens on loopback only and sends nothing out.
    `local` are further arguments of `ray.init` for a local one, such as `num_cpus`.
    """
    require("running on a cluster", "ray")
    with _lock:
        if session() is not None:
            return
        address = _current_address()
        try:
            if address is None:
                _start_local(local)
            else:
                import ray

                ray.init(address)
        except Exception as error:  # Ray reports a failed start with many types, and plain `Exception` too.
            action = "start a local Ray" if address is None else f"join the Ray at {address}"
            raise DeviceError(f"cannot {action}: {error}") from error


def session() -> str | None:
    """Names this process's connection to Ray, if it has one.

    Check it before calling Ray in the background: without a connection, a call starts a new cluster.
    """
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()} {context.get_job_id()}"


@contextmanager
def private_settings() -> Iterator[None]:
    """Processes of Ray that start in this block stay on loopback. The environment is restored afterwards."""
    variables = _VARIABLES | {"HOME": _private_home(), "USERPROFILE": _private_home()}
    if not _has_token_variable() and (token := Path.home() / _TOKEN).is_file():
        variables[_TOKEN_VARIABLE] = str(token)
    # Workers must still find what lives in the real home.
    variables |= {"TRIVIUM_CACHE_DIR": str(Cache().path), "PYTHONUSERBASE": site.getuserbase()}
    variables["HF_HOME"] = os.environ.get("HF_HOME") or str(
        Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface")
    )
    before = {name: os.environ.get(name) for name in (*variables, "PYTHONBREAKPOINT")}
    os.environ.update(variables)
    try:
        with _constants_off():
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@functools.cache
def _private_home() -> str:
    home = tempfile.mkdtemp(prefix="trivium-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Even with usage statistics off, a head node queries cloud metadata services unless it finds this file.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n", encoding="ascii")
    return home


@contextmanager
def _constants_off() -> Iterator[None]:
    """For a program that imported Ray before the variables were set. Ray has no argument for these two."""
    constants = vars(importlib.import_module("ray._private.ray_constants"))
    before = {name: constants[name] for name in _CONSTANTS}
    constants.update(dict.fromkeys(_CONSTANTS, False))
    try:
        yield
    finally:
        constants.update(before)


def _start_local(arguments: Mapping[str, Any]) -> None:
    with private_settings():
        import ray

        labels = _Labels(arguments.get("labels") or {})
        ray.init(
            "local", **{"include_dashboard": False, "logging_level": "warning", **arguments, "labels": labels}
        )
        if not _has_token_variable():
            weakref.finalize(labels, os.environ.setdefault, _TOKEN_VARIABLE, str(Path.home() / _TOKEN))


class _Labels(dict[str, str]):
    """Ray holds a node's labels until it shuts down, and has no other way to tell of that.

    A Ray that the program starts afterwards has the real home, and must be told where the token is.
    """


def _has_token_variable() -> bool:
    return "RAY_AUTH_TOKEN" in os.environ or _TOKEN_VARIABLE in os.environ


def _current_address() -> str | None:
    """Ray itself would retry a dead address for many minutes."""
    if address := os.environ.get("RAY_ADDRESS"):
        if address == "local":
            return None
        if address != "auto" and (silence := _silence(address)):
            raise DeviceError(f"no Ray answers at RAY_ADDRESS={address}: {silence}. Start it, or unset that.")
        return address
    record = Path(_temporary_root(), "ray", "ray_current_cluster")
    address = record.read_text(encoding="utf-8").strip() if record.is_file() else None
    if address and (silence := _silence(address)):
        logger.info("the Ray that was started at %s is gone (%s), so a local one starts", address, silence)
        return None
    return address or None


def _temporary_root() -> str:
    system = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    return os.environ.get("RAY_TMPDIR") or (tempfile.gettempdir() if sys.platform == "win32" else system)


def _silence(address: str) -> str | None:
    """Why nothing listens at the address, or `None` if something does."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or (10001 if parts.scheme else 6379)
        socket.create_connection((parts.hostname, port), _ANSWER_SECONDS).close()
    except (OSError, ValueError) as error:
        return str(error)
    return None
