"""Starts the worker, gives it trials, and kills it when one overruns or the caller is interrupted."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

from trivium.graph.model import Model
from trivium.providers import registry
from trivium.providers.interface import Device, Effort, Settings
from trivium.providers.isolation import channel

logger = logging.getLogger(__name__)

# Replies get a private copy of standard output before anything that might print is imported.
_BOOTSTRAP = """\
import json, os, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = json.loads(sys.stdin.buffer.readline())
from trivium.providers.isolation.worker import serve
serve(replies, int(sys.argv[1]))
"""
_START_SECONDS = 60.0
_IDLE_SECONDS = 3.0
_LONGEST_TIMEOUT = 86_400.0

_lock = threading.Lock()
_idle: list[_Worker] = []
_alive: set[_Worker] = set()


def trial_compile(
    device: Device, model: Model, settings: Settings, effort: Effort, timeout: float
) -> str | None:
    """Compile a subgraph and run it once in a child process. Returns why that failed, or `None`.

    `timeout` does not count the start of the child, which then waits a few seconds for another trial.
    Where no child could make the trial, as with a provider that exists only in this process, the answer is
    `None`: there is nothing against the device.
    """
    if not registry.is_installed(device.provider) or not _can_send(device, model):
        return None
    request = {
        "device": dataclasses.asdict(device),
        "settings": dataclasses.asdict(settings),
        "model": channel.describe_model(model),
        "tuning_seconds": effort.tuning_seconds,
        "key": effort.key,
        "store": effort.store is not None,
        "timeout": min(timeout, _LONGEST_TIMEOUT),
    }
    with _lock:
        worker = _idle.pop() if _idle else None
    if worker is None or not worker.claim():
        worker = _Worker()
    healthy = False
    try:
        if problem := worker.start():
            logger.warning(
                "compiling for %s without a trial: no child process starts (%s)", device.id, problem
            )
            return None
        reason = worker.trial(request, model, effort)
        healthy = reason is None
        return reason
    finally:
        if healthy:
            worker.rest()
            with _lock:
                _idle.append(worker)
        else:
            # A driver that has failed once is not trusted with the next candidate.
            worker.stop()


def shutdown() -> None:
    """End the workers that wait for trials. Those in use by other threads go on."""
    with _lock:
        workers, _idle[:] = list(_idle), []
    for worker in workers:
        worker.stop()


def _can_send(device: Device, model: Model) -> bool:
    """Python functions stay in this process; shaders can go."""
    used = (model.custom_operators.get((x.domain, x.op_type)) for x in model.operations)
    return all(custom is None or (custom.wgsl is not None and device.kind != "cpu") for custom in used)


@dataclasses.dataclass(frozen=True)
class _Job:
    request: dict[str, Any]
    model: Model
    effort: Effort
    verdict: Future[str | None]


class _Worker:
    """A child process, and the thread that does all the blocking talk with it.

    That thread also starts the child, because Linux ties a child's life to the thread that made it.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._started: Future[str | None] = Future()
        self._last_words: deque[str] = deque(maxlen=3)
        self._state = threading.Lock()
        self._resting = False
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="trivium-trial", daemon=True)

    def start(self) -> str | None:
        if self._thread.ident is None:
            _alive.add(self)
            self._thread.start()
        try:
            return self._started.result(_START_SECONDS)
        except TimeoutError:
            return f"no answer in {_START_SECONDS:g} s"

    def claim(self) -> bool:
        """Take a resting worker, unless it has ended meanwhile."""
        with self._state:
            self._resting = False
            usable = not self._stopped and self._process is not None and self._process.poll() is None
        if not usable:
            self.stop()
        return usable

    def rest(self) -> None:
        self._resting = True

    def trial(self, request: dict[str, Any], model: Model, effort: Effort) -> str | None:
        job = _Job(request, model, effort, Future())
        self._jobs.put(job)
        try:
            return job.verdict.result(request["timeout"])
        except TimeoutError:
            return f"the trial compile did not finish in {request['timeout']:g} s"

    def stop(self) -> None:
        self._kill()
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join(5)

    def _kill(self) -> None:
        with self._state:
            self._stopped = True
            process = self._process
        if process is not None and process.poll() is None:
            # A virtual environment's python.exe is only a launcher, and drivers start compilers.
            import psutil

            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()
            process.wait()
        _alive.discard(self)

    def _serve(self) -> None:
        try:
            process = self._spawn()
        except OSError as error:
            self._started.set_result(str(error))
            return
        assert process.stdin is not None and process.stdout is not None
        listener = threading.Thread(
            target=self._listen, args=(process,), name="trivium-trial-log", daemon=True
        )
        listener.start()
        awaited = self._started
        try:
            process.stdin.write(json.dumps([str(entry) for entry in sys.path]).encode() + b"\n")
            process.stdin.flush()
            channel.receive(process.stdout)
            awaited.set_result(None)
            while job := self._next_job():
                awaited = job.verdict
                reason = _converse(process, job)
                del job
                awaited.set_result(reason)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            listener.join(1)
            awaited.set_result(self._obituary(process.returncode))
        except Exception as error:
            awaited.set_exception(error)
        finally:
            self._kill()
            process.stdout.close()
            with contextlib.suppress(OSError):
                process.stdin.close()

    def _spawn(self) -> subprocess.Popen[bytes]:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("this program has no Python interpreter to start")
        with self._state:
            if self._stopped:
                raise OSError("interrupted")
            self._process = subprocess.Popen(
                # -P keeps a json.py in the current folder from standing in for the real one.
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Ctrl-C must reach the parent alone, or it would look like the engine's crash.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            return self._process

    def _next_job(self) -> _Job | None:
        while True:
            try:
                return self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._state:
                    if self._resting:
                        self._stopped = True
                        return None

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stderr is not None
        with process.stderr as lines:
            for line in lines:
                if text := line.decode(errors="replace").strip():
                    logger.debug("worker: %s", text)
                    self._last_words.append(text[:200])

    def _obituary(self, status: int | None) -> str:
        how = f"exit status {status}"
        if status is not None and status < 0:
            how = {x.value: x.name for x in signal.Signals}.get(-status, f"signal {-status}")
        words = f": {' '.join(self._last_words)}" if self._last_words else ""
        return f"the trial compile crashed its process ({how}){words}"


def _converse(process: subprocess.Popen[bytes], job: _Job) -> str | None:
    requests, replies, store = process.stdin, process.stdout, job.effort.store
    assert requests is not None and replies is not None
    channel.send(requests, job.request)
    for payload in channel.model_payloads(job.model):
        channel.send_bytes(requests, payload)
    requests.flush()
    while (message := channel.receive(replies))["is"] != "verdict":
        assert store is not None
        if message["is"] == "put":
            store.put(message["kind"], message["key"], channel.receive_bytes(replies))
        elif (data := store.get(message["kind"], message["key"])) is None:
            channel.send(requests, {"found": False})
        else:
            channel.send(requests, {"found": True}, data)
    return message["reason"]


@atexit.register
def _stop_all() -> None:
    for worker in tuple(_alive):
        worker.stop()


def _disown() -> None:
    """A forked child must neither use nor kill its parent's workers."""
    global _lock
    _lock = threading.Lock()
    _idle.clear()
    _alive.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)
