"""One actor as the driver sees it: placed and restarted by Ray, and given its model again each time."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, ObjectStoreFullError, OutOfDiskError, RayError, RayTaskError

from trivium.cluster.demand import Demand
from trivium.cluster.runtime import session
from trivium.cluster.worker import Job, Site, Unloaded, Worker
from trivium.graph import errors
from trivium.graph.errors import DeviceError, TriviumError

logger = logging.getLogger(__name__)

DEPTH = 4
"""Calls in flight for each piece of a worker's hardware: enough to hide a round trip that takes thrice the
computing."""
HEARTBEAT_SECONDS = 1.0
_SILENT_SECONDS, _PATIENCE_SECONDS = 3.0, 12.0
"""Without a heartbeat for so long, a worker's requests go elsewhere; and for so long, it is replaced."""
_SHARED_HARDWARE = 3
"""What a worker may have besides its reserved cards: the CPU, an integrated GPU and an NPU."""
_MOST_CALLS = 128
"""Each call in flight takes one of the worker's threads."""
_MOST_DEATHS = 3
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 2.0
_PUBLIC_ERRORS = (errors.DataError, errors.ModelError, errors.UnsupportedError, DeviceError)

SHUT_DOWN = "Ray was shut down, and took the workers with it. Distribute the model again."


class Lost(Exception):
    """A call got no answer, because a process, a node or an object was lost. It may be made again."""


class Member:
    """Lives on the fleet's event loop, and is used from no other thread."""

    def __init__(
        self, name: str, demand: Demand, timeout: float, peers: Sequence[Member], max_batch: int = 1
    ) -> None:
        self.name = name
        self.site: Site | None = None
        self.job: Job | None = None
        self.restarts = 0
        self.depth = DEPTH
        """How many calls keep it busy."""
        self.patience = _PATIENCE_SECONDS
        """For how long it may fail to answer. It doubles with each replacement, since an engine that holds
        Python's lock through a long compile looks frozen too."""
        self.failure: TriviumError | None = None
        """Why it has not come back, once it has had its time to."""
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Completes when the process that holds the model now is lost."""
        self.lost.set_result(None)
        self._demand, self._timeout, self._peers = demand, timeout, peers
        self._silence = asyncio.Event()
        self._each_depth = max(DEPTH, 2 * max_batch)  # One batch gathers while another runs.
        most_hardware = _SHARED_HARDWARE + max(1, math.ceil(demand.gpus))
        self._most_calls = min(self._each_depth * most_hardware, _MOST_CALLS)
        self._session = session()
        self._actor = self._create()

    @property
    def is_ready(self) -> bool:
        return not self.lost.done()

    @property
    def is_silent(self) -> bool:
        """Whether its heartbeat is overdue. It may yet come."""
        return self._silence.is_set()

    @property
    def turn(self) -> int:
        """The number of workers on its node that come before it."""
        node = self.site and self.site.node
        return sum((peer.site and peer.site.node) == node for peer in self._peers[: self._peers.index(self)])

    def submit(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Start a call, and return its handle or handles. `options` are Ray's."""
        self._check_session()
        bound = getattr(self._actor, method)
        try:
            return (bound.options(**options) if options else bound).remote(*arguments)
        except (ObjectStoreFullError, OutOfDiskError) as error:
            raise DeviceError(f"the inputs do not fit in this node's object store: {error}") from error

    async def ask(self, method: str, *arguments: Any) -> Any:
        """A quick call, which waits neither behind requests nor for a silent worker."""
        reply = asyncio.ensure_future(receive(self.submit(method, *arguments, concurrency_group="control")))
        silence = asyncio.ensure_future(self._silence.wait())
        try:
            await asyncio.wait([reply, silence], return_when="FIRST_COMPLETED")
            if not reply.done():
                raise Lost(f"it has been silent for over {_SILENT_SECONDS:g} s")
            return reply.result()
        finally:
            reply.cancel()
            silence.cancel()

    async def call(self, method: str, arguments: Callable[[], Sequence[Any]]) -> Any:
        """A call that needs no loaded model, and so can be made again after a restart."""
        cause = None
        for _ in range(_MOST_DEATHS):
            await self.place()
            try:
                return await receive(self.submit(method, *arguments()))
            except Lost as error:
                cause = error
        raise DeviceError(
            f"{self.name} died {_MOST_DEATHS} times while preparing the model, perhaps for lack of memory. "
            f"Use more stages or larger nodes. Ray says: {cause}"
        )

    async def place(self) -> Site:
        """Wait until the actor runs somewhere."""
        cause = None
        for _ in range(_MOST_DEATHS):
            try:
                site = self.site = await asyncio.wait_for(self._site(), self._timeout)
                return site
            except TimeoutError:
                raise self._unplaced() from None
            except Lost as error:
                # Ray has given the actor up, as it does after `ray.kill`.
                cause = error
                self.stop()
                self._actor = self._create()
        raise DeviceError(f"{self.name} cannot start. Is Trivium installed on every node? Ray says: {cause}")

    async def load(self, job: Job) -> None:
        self.job = job
        hardware = await self.call("load", lambda: (job, self.turn))
        self.depth = min(self._each_depth * hardware, self._most_calls)
        self.failure = None
        if not self.is_ready:
            self.lost = asyncio.get_running_loop().create_future()

    async def probe(self) -> None:
        """Find out whether the actor still holds its model."""
        lost = self.lost
        try:
            healthy = lost.done() or await receive(self.submit("is_loaded", concurrency_group="heartbeat"))
        except (Lost, DeviceError) as error:
            logger.info("%s does not answer: %s", self.name, error)
            healthy = False
        if not (healthy or lost.done()):
            lost.set_result(None)

    async def watch(self, changed: Callable[[], None]) -> None:
        """Bring the model back whenever it is lost, and tell whenever that or its silence changes."""
        while True:
            while self.is_ready:
                await asyncio.wait([self.lost], timeout=HEARTBEAT_SECONDS)
                await self._listen(changed)
            changed()
            if session() != self._session:
                return
            logger.warning("%s was lost. It is being restarted, and its requests are sent again.", self.name)
            self.restarts += 1
            while not self.is_ready:
                try:
                    assert self.job is not None
                    await self.load(self.job)
                except TriviumError as error:
                    logger.info("%s is not back yet: %s", self.name, error)
                    self.failure = error
                changed()
                if not self.is_ready:
                    await asyncio.sleep(_RETRY_SECONDS)

    def replace(self, cause: str) -> None:
        """Give up a process that is alive and of no use."""
        if self.is_ready and session() == self._session:
            logger.warning("%s is being replaced: %s.", self.name, cause)
            self.patience *= 2
            self.lost.set_result(None)
            self.stop()
            self._actor = self._create()

    def stop(self) -> None:
        if session() == self._session:
            ray.kill(self._actor)

    async def _listen(self, changed: Callable[[], None]) -> None:
        """Wait for one heartbeat."""
        beat, waited = asyncio.ensure_future(self.probe()), 0.0
        try:
            # Time is counted in beats, so that a pause of this process is not held against the worker.
            while True:
                await asyncio.wait(
                    [beat, self.lost], timeout=HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED"
                )
                if beat.done() or not self.is_ready:
                    break
                waited += HEARTBEAT_SECONDS
                if waited >= self.patience:
                    self.replace(f"it has been silent for {waited:g} s")
                elif waited >= _SILENT_SECONDS and not self.is_silent:
                    logger.warning("%s is silent, so its requests also go elsewhere.", self.name)
                    self._silence.set()
                    changed()
        finally:
            beat.cancel()
        if self.is_silent:
            self._silence.clear()
            changed()

    async def _site(self) -> Site:
        # Ray's own retries back off for up to a minute, long after the actor is back.
        while True:
            try:
                return await self.ask("site")
            except Lost as error:
                if not isinstance(error.__cause__, ActorUnavailableError):
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    def _create(self) -> Any:
        self._check_session()
        remote: Any = ray.remote  # Its annotations lack `concurrency_groups`.
        actor = remote(concurrency_groups={"control": 1, "heartbeat": 1})(Worker)
        return actor.options(
            **self._demand.actor_options(),
            max_restarts=-1,
            max_concurrency=self._most_calls,
            scheduling_strategy="SPREAD",
        ).remote()

    def _check_session(self) -> None:
        if session() != self._session:
            raise DeviceError(SHUT_DOWN)

    def _unplaced(self) -> DeviceError:
        self._check_session()
        free, total = map(self._demand.describe, (ray.available_resources(), ray.cluster_resources()))
        return DeviceError(
            f"Ray did not start {self.name} within {self._timeout:g} s. It needs {self._demand} on one node; "
            f"the whole cluster has {free or 'none'} free, of {total or 'none'}. "
            "Close other distributed models, add nodes, or give a longer timeout=."
        )


async def receive(handle: Any) -> Any:
    """A call's result. The worker's own errors arrive as Trivium's, and anything else as `Lost`."""
    try:
        return await asyncio.wrap_future(handle.future())
    except RayTaskError as error:
        cause = error.cause
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, RayError | Unloaded):
            raise Lost(str(cause)) from error
        for public in _PUBLIC_ERRORS:
            if isinstance(cause, public):
                raise public(str(cause)) from error
        raise DeviceError(f"a worker failed with {type(cause).__name__}: {cause}") from error
    except RayError as error:
        raise Lost(str(error)) from error
