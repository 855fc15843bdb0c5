"""Drives the engine core on the main thread, for the server's thread, which hands it requests and calls."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from ringattn.engine.commands import Report
from ringattn.engine.core import EngineCore
from ringattn.engine.outputs import Delta
from ringattn.engine.request import Request
from ringattn.errors import InputError, RingError
from ringattn.server.metrics import Metrics

Listener = Callable[[Delta], None]  # runs on the engine's thread

_IDLE_SECONDS = 1.0  # an idle ring is asked this often whether it is alive


class QueueFullError(Exception):
    pass


class AsyncEngine:
    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self.core, self._max_queue = core, max_queue
        self.failure: RingError | None = None
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._when_idle: dict[Callable[[], None], None] = {}  # as a set
        self._listeners: dict[Request, Listener] = {}  # of every request that is accepted and not finished
        self._lock = threading.RLock()  # nothing is accepted or posted after a failure
        self.metrics = Metrics(core, lambda: self.waiting)

    @property
    def busy(self) -> bool:
        return self.core.busy or not self._inbox.empty()

    @property
    def waiting(self) -> int:
        return max(0, len(self._listeners) - self.core.running)

    def check_room(self, count: int = 1) -> None:
        """Refuses a call of `count` requests that would leave more than `max_queue` waiting."""
        if self.failure:
            raise self.failure
        batch = self.core.config.options.max_num_seqs
        if count > self._max_queue + batch:
            raise InputError(f"This service takes at most {self._max_queue + batch} choices in one call.")
        waiting = self.waiting
        free_places = 0 if waiting else batch - self.core.running
        if waiting + count - free_places > self._max_queue:
            raise QueueFullError(
                f"{waiting} of at most {self._max_queue} requests are waiting, which leaves no room for "
                f"{count} more. Try again later."
            )

    def submit(self, requests: Sequence[Request], listener: Listener) -> Future[None]:
        """Each request gets a last delta, whatever happens. The future tells when all are added."""
        with self._lock:
            self.check_room(len(requests))
            self._listeners |= dict.fromkeys(requests, listener)
            return self.post(lambda: self._add(requests))

    def abort(self, requests: Sequence[Request]) -> None:
        def abort_all() -> None:
            for request in requests:
                self.core.abort(request)

        if any(request in self._listeners for request in requests):
            with suppress(RingError):  # they have ended with the engine
                self.post(abort_all)

    def post(self, function: Callable[[], Any]) -> Future[Any]:
        """Has `function` run between two steps."""
        with self._lock:
            if self.failure:
                raise self.failure
            self._inbox.put((function, future := Future[Any]()))
            return future

    def post_when_idle(self, function: Callable[[], None]) -> None:
        """Has `function` run once no request is open, and only once however often it is posted."""
        self.post(lambda: self._when_idle.setdefault(function))

    async def call(self, function: Callable[[], Any]) -> Any:
        return await asyncio.shield(asyncio.wrap_future(self.post(function)))

    def run(self, goes_on: Callable[[], bool]) -> None:
        reason = "The service is shutting down."
        try:
            while goes_on():
                self._run_calls()
                for delta in self.core.step():
                    self._deliver(delta)
        except RingError as error:
            reason = str(error)
            raise
        except Exception:
            reason = "The service has failed. Its log says why."
            raise
        finally:
            self._fail(RingError(reason))

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            try:
                self.core.add_request(request)
            except InputError as error:
                self._deliver(Delta.failed(request, error))

    def _deliver(self, delta: Delta) -> None:
        listener = self._listeners[delta.request]
        if delta.finish_reason:
            self.metrics.count(delta)
            with self._lock:
                del self._listeners[delta.request]
        listener(delta)

    def _run_calls(self) -> None:
        while self._when_idle and not self.core.busy:
            self._when_idle.popitem()[0]()
        if not self.busy:
            try:
                self._run_call(*self._inbox.get(timeout=_IDLE_SECONDS))
            except Empty:
                self.core.executor.run(Report())
        for _ in range(self._inbox.qsize()):
            self._run_call(*self._inbox.get())

    def _run_call(self, function: Callable[[], Any], future: Future[Any]) -> None:
        try:
            result = function()
        except InputError as error:
            future.set_exception(error)
        except BaseException:
            future.set_exception(RingError("The service has failed."))
            raise
        else:
            future.set_result(result)

    def _fail(self, failure: RingError) -> None:
        with self._lock:
            self.failure = failure
        for request in list(self._listeners):
            self._deliver(Delta.failed(request, failure))
        with suppress(Empty):
            while True:
                self._inbox.get_nowait()[1].set_exception(failure)
