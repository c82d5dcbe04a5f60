"""Lets a vendor's compiler meet a model in a child process first, where a crash or a hang costs little."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np

from trivium.graph.errors import DataError, DeviceError, TriviumError, UnsupportedError
from trivium.graph.model import Model, Operation, ValueType
from trivium.providers import registry
from trivium.providers.bound import Bound
from trivium.providers.interface import Device, Effort, Settings, Store
from trivium.providers.isolation import channel, limits
from trivium.providers.isolation.supervisor import Child, ChildEnded
from trivium.providers.refusal import RefusedValuesError

logger = logging.getLogger(__name__)

T = TypeVar("T")

is_child = False
"""Whether this process is such a child, and so does the work itself."""

_KIND = "verdicts"
_WAITS = (60.0, 600.0, 3600.0, 86_400.0)
"""Seconds until a crash or time-out is tried again, by how many there have been in a row."""
_CHECK_SECONDS = 30.0

_resting: dict[str, deque[Child]] = {}
"""By device, since vendors' libraries clash: after Qualcomm's compiler has run, wgpu cannot be imported."""


@dataclass(frozen=True)
class Failure:
    reason: str
    lost: bool = False
    """Whether the device itself is in trouble, whatever it is given."""
    retry_at: float | None = None
    """From what `time.time()` it is worth another try, as a crash, a time-out and a loss are."""
    strikes: int = 0


def trial_compile(
    device: Device,
    model: Model,
    settings: Settings,
    effort: Effort,
    *,
    seconds: float | None = None,
    verdict_key: str | None = None,
) -> Failure | None:
    """Compile a subgraph and run it once in a child process. Returns why that failed, or `None`.

    With `effort.key`, the child stores its compile for the parent to load. With `verdict_key`, the verdict is
    stored too: success and refusal for good, a crash or a time-out for a while, and a loss not at all.
    Where no child could make the trial, as with a provider that exists only in this process, the answer is
    `None`: there is nothing against the device.
    """
    if device.kind == "cpu" or not has_children(device) or not _can_send(model):
        return None
    seconds = seconds or limits.compile_seconds()
    store, key = effort.store if verdict_key else None, f"trial 2 {verdict_key} {settings} {seconds}"
    known, earlier = _recall(store, key)
    if known and (earlier is None or earlier.retry_at is None or time.time() < earlier.retry_at):
        return earlier
    try:
        failure = _attempt(device, model, settings, effort, seconds, earlier.strikes if earlier else 0)
    except _NoChild as error:
        logger.warning("compiling for %s without a trial: %s", device.id, error)
        return None
    if store is not None and not (failure and failure.lost):
        store.put(_KIND, key, msgspec.json.encode(failure))
    return failure


def ask(function: Callable[..., T], device: Device, model: Model | None = None) -> T:
    """`function(device)` or `function(device, model)`, called in a child process where there can be one.

    The function stands at the top of a module, and returns what JSON could hold. Raises `DeviceError` if the
    child crashes or overruns.
    """
    models = () if model is None else (model,)
    if not has_children(device):
        return function(device, *models)
    arguments: dict[str, Any] = {"function": f"{function.__module__}:{function.__name__}", "device": device}
    payloads = None
    if model is not None:
        arguments["model"], payloads = channel.describe_model(dataclasses.replace(model, custom_operators={}))
    try:
        with _borrowed(device.label) as child:
            return child.call("ask", arguments, limits.compile_seconds(), payloads)
    except _NoChild as error:
        logger.warning("asking %s in this process: %s", device.id, error)
        return function(device, *models)


def shutdown() -> None:
    """End the children that wait for trials. Those in use by other threads go on."""
    for children in list(_resting.values()):
        while child := _take(children):
            child.stop()


def compile_and_run(device: Device, model: Model, settings: Settings, effort: Effort) -> None:
    """A trial, as the child makes it."""
    provider = registry.provider(device.provider)
    executable = provider.compile(device, model, settings, effort)
    types = [model.types[name] for name in model.inputs]
    if any(value.dtype is None or value.shape is None for value in types):
        return
    inputs = [_made_up(value) for value in types]
    try:
        Bound(provider, device, model, executable).run(inputs)
    except (DataError, RefusedValuesError) as error:
        logger.debug(
            "the made-up inputs do not suit the subgraph, which is no fault of the device: %s", error
        )


def smallest_model() -> Model:
    """One operation that nearly every device runs."""
    types = dict.fromkeys("xy", ValueType(np.dtype(np.float32), (1, 4)))
    relu = Operation.make("relu", "Relu", ["x"], ["y"])
    return Model(
        operations=(relu,), inputs=("x",), outputs=("y",), types=types, constants={}, opsets={"": 17}
    )


def is_well(device: Device) -> bool:
    """Whether the device still works in this process. A refusal is a sign of life too."""
    try:
        compile_and_run(device, smallest_model(), Settings(), Effort())
    except Exception as error:  # A lost driver can fail in any way.
        logger.debug("%s fails the smallest model: %s", device.id, error)
        return isinstance(error, UnsupportedError)
    return True


class _NoChild(Exception):
    pass


def has_children(device: Device) -> bool:
    """Whether this process hands the device's risky work to a child."""
    disabled = "isolation" in os.environ.get("TRIVIUM_DISABLE", "").split(",")
    return not (is_child or disabled) and registry.is_installed(device.provider)


def _can_send(model: Model) -> bool:
    """Python functions stay in this process; shaders can go."""
    used = (model.custom_operators.get((x.domain, x.op_type)) for x in model.operations)
    return all(custom is None or custom.wgsl is not None for custom in used)


def _recall(store: Store | None, key: str) -> tuple[bool, Failure | None]:
    data = None if store is None else store.get(_KIND, key)
    return (False, None) if data is None else (True, msgspec.json.decode(data, type=Failure | None))


def _attempt(
    device: Device, model: Model, settings: Settings, effort: Effort, seconds: float, strikes: int
) -> Failure | None:
    try:
        _trial(device, model, settings, effort, seconds)
    except ChildEnded as error:
        if error.is_blameless:
            return Failure(f"the trial compile {error.cause}", lost=True, retry_at=time.time())
        wait = _WAITS[min(strikes, len(_WAITS) - 1)]
        # A reset of the device looks like a crash of its compiler, until the smallest model fails too.
        lost = not _survives_smallest_model(device, min(seconds, _CHECK_SECONDS))
        return Failure(f"the trial compile {error.cause}", lost, time.time() + wait * (not lost), strikes + 1)
    except DeviceError as error:
        return Failure(str(error), lost=True, retry_at=time.time())
    except TriviumError as error:
        return Failure(str(error))
    return None


def _survives_smallest_model(device: Device, seconds: float) -> bool:
    try:
        _trial(device, smallest_model(), Settings(), Effort(), seconds)
    except (TriviumError, _NoChild) as error:
        return not isinstance(error, DeviceError)
    return True


def _trial(device: Device, model: Model, settings: Settings, effort: Effort, seconds: float) -> None:
    device = dataclasses.replace(device, isolated=False)
    arguments, payloads = channel.describe_compile(device, model, settings, effort)
    with _borrowed(device.label) as child:
        child.call("trial", arguments | {"seconds": seconds}, seconds, payloads, effort.store)


@contextmanager
def _borrowed(subject: str) -> Iterator[Child]:
    """A child for this thread alone. It then waits a few seconds for further work, unless it has failed."""
    children = _resting.setdefault(subject, deque())
    try:
        child = _take(children) or Child(subject)
    except ChildEnded as error:
        raise _NoChild(f"the child {error.cause}") from error
    try:
        yield child
    except BaseException:
        # A driver that has failed once is not trusted with the next candidate.
        child.stop()
        raise
    children.append(child)


def _take(children: deque[Child]) -> Child | None:
    while True:
        try:
            child = children.pop()
        except IndexError:
            return None
        if child.claim():
            return child


def _made_up(value: ValueType) -> np.ndarray:
    """Ones, since zeros may be divided by."""
    shape = [size if isinstance(size, int) else 1 for size in value.shape or ()]
    return np.full(shape, "1", object) if value.dtype == object else np.ones(shape, value.dtype)
