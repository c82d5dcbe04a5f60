"""Starts a child process, makes calls in it, and kills it when one of them overruns."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import json
import logging
import math
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

from trivium.graph.errors import DataError, DeviceError, ModelError, UnsupportedError
from trivium.providers.interface import Store
from trivium.providers.isolation import channel
from trivium.providers.isolation.shared import Pool, Region
from trivium.providers.refusal import RefusedValuesError

logger = logging.getLogger(__name__)

ERRORS = (RefusedValuesError, UnsupportedError, DataError, ModelError, DeviceError)
"""What a call may raise, each before its base class."""

# Replies get a private copy of standard output before anything that might print is imported.
_BOOTSTRAP = """\
import json, os, sys
replies = os.fdopen(os.dup(1), "wb", 0)
os.dup2(2, 1)
requests = os.fdopen(os.dup(0), "rb", 0)
sys.path[:] = json.loads(requests.readline())
from trivium.providers.isolation.worker import serve
serve(requests, replies, int(sys.argv[1]), sys.argv[2])
"""
_START_SECONDS = 60.0
_IDLE_SECONDS = 3.0
_WATCH_SECONDS = 0.1
_MOST_NOTICES = 64
_CROWDED_SECONDS = 10.0
"""Once two calls have overlapped, more are expected to for this long."""
_CLOSED = "was closed"
_BACKTRACE = re.compile(
    r"\d+: |at \S+:\d+|note: |stack backtrace|thread caused non-unwinding|panic in a func"
)

_alive: set[Child] = set()


class ChildEnded(DeviceError):
    """The child crashed, overran or did not start. `cause` completes a sentence about the call."""

    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(f"{subject} {cause}")
        self.cause = cause
        self.is_blameless = cause == _CLOSED
        """Whether this process ended it for reasons of its own, as it does at exit."""


@dataclass(eq=False)
class _Call:
    seconds: float
    deadline: float = math.inf
    store: Store | None = None
    lent: list[Region] = field(default_factory=list)
    """The regions of the notices that went ahead of it."""
    inbox: deque[channel.Message] = field(default_factory=deque)


class Child:
    """A fresh interpreter that serves calls from any number of threads.

    It ends by itself once it has been idle for a few seconds and holds nothing for the parent.
    """

    def __init__(self, subject: str) -> None:
        """`subject` names it in errors. Raises `ChildEnded` if it does not start."""
        self.subject = subject
        self._ended: str | None = None
        self._state = threading.Condition(threading.Lock())
        self._is_being_read = False
        self._writing = threading.Lock()
        self._numbers = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._last_used = time.monotonic()
        self._crowded_until = 0.0
        self._held: set[int] = set()
        self._dropped: deque[int] = deque()
        self._notices: deque[tuple[channel.Notice, Region]] = deque()
        self._last_words: deque[str] = deque(maxlen=3)
        self._process: subprocess.Popen[bytes] | None = None
        self._spawned, self._silent, self._gone = threading.Event(), threading.Event(), threading.Event()
        _alive.add(self)
        try:
            self.pool = Pool()
            # That thread also starts the child, because Linux ties a child's life to the thread that made it.
            _start(self._supervise)
            self._spawned.wait()
            self.call("confirm", {}, _START_SECONDS)
        except (OSError, RuntimeError) as error:
            self.stop()
            raise ChildEnded(subject, f"has no process to run in: {error}") from error
        except BaseException:
            self.stop()
            raise

    @property
    def holds_anything(self) -> bool:
        """Or held, if it has ended."""
        return len(self._held) > len(self._dropped)

    def claim(self) -> bool:
        """Whether it is alive. If so, it will not end for being idle just now."""
        with self._state:
            self._last_used = time.monotonic()
            return self._ended is None

    def check(self) -> None:
        """Raises `ChildEnded` if it has."""
        if self._ended is not None:
            raise ChildEnded(self.subject, self._ended)

    def call(
        self,
        verb: str,
        arguments: dict[str, Any],
        seconds: float,
        payloads: channel.Payloads | None = None,
        store: Store | None = None,
    ) -> Any:
        """The result of one of the worker's methods, which may use `store`. After `seconds` it is killed."""
        call = _Call(seconds, store=store)
        number = self._send(verb, arguments, payloads, call)
        try:
            return self._await(number, call)
        except KeyboardInterrupt:
            _start(self._abandon, number, call)
            raise

    def notify(self, notice: channel.Notice, region: Region, seconds: float) -> None:
        """Have something done ahead of the next call, which saves a round trip. It is lent `region`."""
        self._notices.append((notice, region))
        if len(self._notices) > _MOST_NOTICES:
            self.call("confirm", {}, seconds)

    def hold(self, handle: int) -> Callable[[], None]:
        """Note that the child keeps an object. The function that lets it go is safe in a finaliser."""
        self._held.add(handle)
        return lambda: self._dropped.append(handle)

    def stop(self, cause: str = _CLOSED) -> None:
        with self._state:
            self._ended = self._ended or cause
            process = self._process
        if process is not None and process.poll() is None:
            # A virtual environment's python.exe is only a launcher, and drivers start compilers.
            import psutil

            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()
            # A process that is stuck inside a driver may outlast even this.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        _alive.discard(self)
        self._gone.set()
        with self._state:
            self._state.notify_all()

    def disown(self) -> None:
        """After a fork: the child is the other process's, and the threads that spoke to it are not here."""
        self._ended, self._process = "was opened before this process forked", None
        self._state, self._writing = threading.Condition(), threading.Lock()

    def _send(
        self, verb: str, arguments: dict[str, Any], payloads: channel.Payloads | None, call: _Call
    ) -> int:
        with self._writing:
            with self._state:
                self.check()
                number, now = next(self._numbers), time.monotonic()
                if self._calls:
                    self._crowded_until = now + _CROWDED_SECONDS
                call.deadline = now + call.seconds
                self._calls[number] = call
            # The objects are taken first, so that a notice about one of them is sure to go ahead of its end.
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self._held.difference_update(dropped)
            notices = [self._notices.popleft() for _ in range(len(self._notices))]
            call.lent = [region for _, region in notices]
            ahead = [*(notice for notice, _ in notices), *(("drop", {"handle": each}) for each in dropped)]
            self._write(channel.Message(number, verb, arguments, ahead, now > self._crowded_until), payloads)
        return number

    def _write(self, message: channel.Message, payloads: channel.Payloads | None) -> None:
        assert self._process is not None and self._process.stdin is not None
        try:
            self.check()
            channel.send(self._process.stdin, message, payloads)
        except OSError as error:
            self._bury()
            raise ChildEnded(self.subject, self._ended or "") from error
        except BaseException:
            self.stop("was interrupted in the middle of a message")
            raise

    def _await(self, number: int, call: _Call) -> Any:
        while True:
            message = self._next_message(call)
            arguments = message.arguments
            if message.verb == "result":
                return arguments["value"]
            if message.verb == "error":
                if arguments["lost"]:
                    self.stop(f"was lost: {arguments['text']}")
                raise ERRORS[arguments["kind"]](arguments["text"])
            assert call.store is not None
            if message.verb == "put":
                call.store.put(arguments["kind"], arguments["key"], bytes(message.payloads[0]))
            else:
                data = call.store.get(arguments["kind"], arguments["key"])
                with self._writing:
                    self._write(channel.Message(number, "stored", {}), None if data is None else (1, [data]))

    def _abandon(self, number: int, call: _Call) -> None:
        """Somebody must still read the reply to a call whose caller was interrupted."""
        try:
            if number in self._calls:
                self._await(number, call)
        except ERRORS as error:
            logger.debug("an interrupted call failed: %s", error)

    def _next_message(self, call: _Call) -> channel.Message:
        """Callers take turns to read for all. A thread for that would cost each call another wake-up."""
        while True:
            with self._state:
                while not call.inbox and self._is_being_read and not self._gone.is_set():
                    self._state.wait()
                if call.inbox:
                    return call.inbox.popleft()
                self.check()
                self._is_being_read = True
            message = None
            try:
                message = self._read()
            finally:
                with self._state:
                    if message is not None:
                        self._deliver(message)
                    self._is_being_read = False
                    self._state.notify_all()

    def _read(self) -> channel.Message | None:
        assert self._process is not None and self._process.stdout is not None
        # Waiting apart from reading lets an interrupt come between two messages. Windows cannot poll a pipe.
        if sys.platform != "win32":
            poller = select.poll()
            poller.register(self._process.stdout, select.POLLIN)
            if not poller.poll(1000):
                return None
        try:
            return channel.receive(self._process.stdout)
        except (EOFError, OSError):
            self._bury()
            return None
        except BaseException:
            self.stop("was interrupted in the middle of a message")
            raise

    def _deliver(self, message: channel.Message) -> None:
        call = self._calls[message.number]
        call.inbox.append(message)
        if message.verb in ("result", "error"):
            del self._calls[message.number]
            self._last_used = time.monotonic()
            for region in call.lent:
                self.pool.give_back(region)

    def _supervise(self) -> None:
        try:
            process = self._spawn()
            assert process.stdin is not None
            _start(self._listen, process.stderr)
            process.stdin.write(json.dumps([str(entry) for entry in sys.path]).encode() + b"\n")
        except (OSError, RuntimeError) as error:
            self.stop(f"has no process to run in: {error}")
            return
        finally:
            self._spawned.set()
        while not self._gone.wait(_WATCH_SECONDS):
            if process.poll() is not None:
                self._bury()
            elif self._is_over():
                self.stop()
            elif self._dropped and not self._calls:
                # Memory must come free even if no further call comes. This thread may never wait for a pipe.
                _start(self._flush)
        with self._writing:
            process.stdin.close()
        with self._state:
            self._state.wait_for(lambda: not self._is_being_read)
            assert process.stdout is not None
            process.stdout.close()

    def _is_over(self) -> bool:
        now = time.monotonic()
        with self._state:
            if overdue := next((call for call in self._calls.values() if now > call.deadline), None):
                self._ended = self._ended or f"did not finish in {overdue.seconds:g} s"
            elif self._calls or self._held:
                self._last_used = now
            elif now > self._last_used + _IDLE_SECONDS:
                self._ended = self._ended or "was idle"
            return self._ended is not None

    def _flush(self) -> None:
        try:
            self.call("confirm", {}, _START_SECONDS)
        except ChildEnded as error:
            logger.debug("nothing is left to free: %s", error)

    def _spawn(self) -> subprocess.Popen[bytes]:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("this program has no Python interpreter to start")
        with self._state:
            if self._ended:
                raise OSError("interrupted")
            self._process = subprocess.Popen(
                # -P keeps a json.py in the current folder from standing in for the real one.
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(os.getpid()), self.pool.address],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=self.pool.descriptors,
                # Ctrl-C must reach the parent alone, or it would look like the engine's crash.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            return self._process

    def _listen(self, stream: IO[bytes]) -> None:
        with stream, open(stream.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                if text := line.strip():
                    logger.debug("child: %s", text)
                    if not _BACKTRACE.match(text):
                        self._last_words.append(text[:200])
        self._silent.set()

    def _bury(self) -> None:
        """The child has gone by itself: find out how."""
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._silent.wait(1)
        status = self._process.returncode
        how = f"exit status {status}"
        if status is not None and status < 0:
            how = {x.value: x.name for x in signal.Signals}.get(-status, f"signal {-status}")
        words = f": {' '.join(self._last_words)}" if self._last_words else ""
        self.stop(f"crashed its process ({how}){words}")


def _start(target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=target, args=arguments, name="trivium-child", daemon=True).start()


@atexit.register
def _stop_all() -> None:
    for child in tuple(_alive):
        child.stop()


def _disown_all() -> None:
    while _alive:
        _alive.pop().disown()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
