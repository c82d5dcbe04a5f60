"""A model that is run step after step, with some outputs coming back as inputs."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np

from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.graph.state.initial import InitialState
from trivium.graph.state.stepping import Stepping
from trivium.inputs import Inputs
from trivium.runtime.exhaustion import out_of_memory


class Stepper(Protocol):
    """Holds the state, in this process or on workers."""

    def step(self, given: Mapping[str, Any]) -> dict[str, Any]: ...

    def state(self) -> dict[str, np.ndarray]: ...

    def clear(self) -> None: ...


class Stream:
    """Get one from `graph.stream()`. Its steps take turns; different streams run side by side."""

    def __init__(self, source: Model, folded: Model, stepping: Stepping, stepper: Stepper) -> None:
        self._types = {name: source.types[name] for name in source.inputs}
        self._carried = {each.input: each for each in stepping.carried}
        self._inputs = Inputs({n: type for n, type in self._types.items() if n not in self._carried})
        self._initial = InitialState(dataclasses.replace(folded, carried=stepping.carried))
        self._stepper: Stepper | None = stepper
        self._has_state = False
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Take one step, and return the outputs that are not carried.

        A carried input that is given becomes the state. Otherwise the state starts as zeros, and a cache
        with nothing in it.
        """
        given = [name for name in self._carried if name in inputs] if isinstance(inputs, Mapping) else []
        checker = self._inputs
        if given:
            checker = Inputs({**checker.types, **{name: self._types[name] for name in given}})
        try:
            feed = dict(zip(checker.types, checker.check(inputs), strict=True))
            feed.update((name, feed[name].copy()) for name in given)
            with self._lock:
                stepper = self._open()
                if not self._has_state:
                    known = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)}
                    missing = [each for name, each in self._carried.items() if name not in feed]
                    feed.update((each.input, self._initial.zeros(each, known)) for each in missing)
                outputs = stepper.step(feed)
                self._has_state = True
                return outputs
        except MemoryError as error:
            raise out_of_memory(error) from error

    def state(self) -> dict[str, np.ndarray]:
        """A copy of each carried input, which `run` of any stream takes back. Empty before the first step."""
        with self._lock:
            return self._open().state()

    def reset(self) -> None:
        """Drop the state, so that the next step is a first one."""
        with self._lock:
            self._has_state = False
            self._open().clear()

    def close(self) -> None:
        """Free the state's memory now, without waiting for the last reference to go."""
        with self._lock:
            stepper, self._stepper = self._stepper, None
        if stepper is not None:
            stepper.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._stepper is None else f"{len(self._carried)} carried"
        return f"<trivium.Stream {list(self._inputs.types)}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Stream holds device memory and cannot be pickled. Send its state() instead.")

    def _open(self) -> Stepper:
        if self._stepper is None:
            raise DataError("the stream is closed. Open another with graph.stream().")
        return self._stepper
