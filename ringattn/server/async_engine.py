"""Drives the engine core on the main thread, for the server's thread, which hands it requests and calls."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from ringattn.engine.commands import Report
from ringattn.engine.core import EngineCore
from ringattn.engine.outputs import Delta
from ringattn.engine.request import Request
from ringattn.errors import InputError, RequestError, RingError
from ringattn.server.errors import ApiError
from ringattn.server.metrics import Metrics

log = logging.getLogger(__name__)

Listener = Callable[[Delta], None]  # runs on the engine's thread, unless the service is ending

_IDLE_SECONDS = 1.0  # an idle ring is asked this often whether it is alive
_SILENT_SECONDS = 10  # after which a rank counts as lost, until it answers again


class AsyncEngine:
    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self.core, self._max_queue, self._mesh = core, max_queue, core.executor.runner.mesh
        self.failure: RingError | None = None
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._when_idle: dict[Callable[[], None], None] = {}  # as a set
        self._listeners: dict[Request, Listener] = {}  # of every request that is accepted and not finished
        self._newcomers: list[tuple[Sequence[Request], Future[None]]] = []  # calls added since the last step
        self._asked_at: float | None = None  # while the idle ring has not answered
        self._lock = threading.RLock()  # nothing is accepted or posted after a failure
        self.metrics = Metrics(core, lambda: self.waiting)

    @property
    def busy(self) -> bool:
        return bool(self._listeners) or not self._inbox.empty()

    @property
    def waiting(self) -> int:
        """Requests for which the batch has no place."""
        return max(0, len(self._listeners) - self.core.places)

    def check_health(self) -> None:
        if self.failure:
            raise RingError(self.failure.message)
        asked_at = self._asked_at
        silent = max(self._mesh.silent_seconds, time.monotonic() - asked_at if asked_at else 0)
        if silent > _SILENT_SECONDS:
            raise RingError(f"A rank has not answered for {silent:.0f} s.")

    def check_room(self, count: int = 1) -> None:
        """Refuses a call of `count` requests that would leave more than `max_queue` waiting."""
        self.check_health()
        most = self._max_queue + self.core.config.options.max_num_seqs
        if count > most:
            raise InputError(f"This service takes at most {most} choices in one call.")
        if len(self._listeners) + count - self.core.places > self._max_queue:
            raise self._queue_is_full()

    def submit(
        self, requests: Sequence[Request], listener: Listener, accept: Callable[[], None] = lambda: None
    ) -> Future[None]:
        """After `accept`, each request gets a last delta. The future tells when none can be refused."""
        with self._lock:
            self.check_room(len(requests))
            accept()
            self._listeners |= dict.fromkeys(requests, listener)
            settled = Future[None]()
            settled.set_running_or_notify_cancel()
            self.post(lambda: self._add(requests, settled))
            return settled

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
                raise RingError(self.failure.message)
            self._inbox.put((function, future := Future[Any]()))
            return future

    def post_when_idle(self, function: Callable[[], None]) -> None:
        """Has `function` run once no request is open, and only once however often it is posted."""
        self.post(lambda: self._when_idle.setdefault(function))

    async def call(self, function: Callable[[], Any]) -> Any:
        self.check_health()
        return await asyncio.shield(asyncio.wrap_future(self.post(function)))

    def run(self) -> None:
        """Until `stop`, or until the ring fails."""
        try:
            while not self.failure:
                self._run_calls()
                self._step()
        except RingError as error:
            self.stop(error.message)
            raise
        except Exception:
            self.stop("The service has failed. Its log says why.")
            raise
        finally:
            self.stop()

    def stop(self, reason: str = "The service is shutting down.") -> None:
        """Fails all that is open. Any thread may call it, even while a step hangs."""
        with self._lock:
            if self.failure:
                return
            self.failure = failure = RingError(reason)
        for request in list(self._listeners):
            self._deliver(Delta.failed(request, failure))
        with suppress(Empty):
            while True:
                self._inbox.get_nowait()[1].set_exception(failure)
        for _, settled in self._take_newcomers():
            settled.set_result(None)
        self._inbox.put((lambda: None, Future()))  # wakes an idle engine

    def _add(self, requests: Sequence[Request], settled: Future[None]) -> None:
        self._newcomers.append((requests, settled))
        for request in requests:
            try:
                self.core.add_request(request)
            except InputError as error:
                self._deliver(Delta.failed(request, error))

    def _step(self) -> None:
        deltas, newcomers = self.core.step(), self._take_newcomers()
        self._keep_queue_limit([requests for requests, _ in newcomers])
        for delta in deltas:
            self._deliver(delta)
        for _, settled in newcomers:
            settled.set_result(None)

    def _take_newcomers(self) -> list[tuple[Sequence[Request], Future[None]]]:
        with self._lock:
            newcomers, self._newcomers = self._newcomers, []
            return newcomers

    def _keep_queue_limit(self, calls: list[Sequence[Request]]) -> None:
        """Only a step shows whether the pages leave as many places as these calls were promised."""
        for requests in reversed(calls):
            # A document has had its reply already.
            waits = any(self.core.is_waiting(request) and not request.pins for request in requests)
            if waits and self.waiting > self._max_queue:
                for request in requests:
                    self.core.abort(request)
                    self._deliver(Delta.failed(request, self._queue_is_full()))

    def _queue_is_full(self) -> ApiError:
        return ApiError(
            429,
            f"This call would leave more than {self._max_queue} requests waiting. "
            "Try again later, or with fewer choices.",
        )

    def _deliver(self, delta: Delta) -> None:
        with self._lock:
            listener = self._listeners.get(delta.request)
            if listener is None:  # it has been failed from here, or it moves a document's pin
                return
            if delta.finish_reason:
                self.metrics.count(delta)
                del self._listeners[delta.request]
        if isinstance(delta.error, RequestError) and delta.error.advice:
            log.error("A request has failed: %s", delta.error)
        listener(delta)

    def _run_calls(self) -> None:
        while self._when_idle and not self.core.busy:
            self._when_idle.popitem()[0]()
        if not self.core.busy:
            try:
                self._run_call(*self._inbox.get(timeout=_IDLE_SECONDS))
            except Empty:
                self._asked_at = time.monotonic()
                self.core.executor.run(Report())
                self._asked_at = None
        with suppress(Empty):  # `stop` may take them meanwhile
            for _ in range(self._inbox.qsize()):
                self._run_call(*self._inbox.get_nowait())

    def _run_call(self, function: Callable[[], Any], future: Future[Any]) -> None:
        try:
            result = function()
        except (InputError, RequestError) as error:
            future.set_exception(error)
        except BaseException:
            future.set_exception(RingError("The service has failed."))
            raise
        else:
            future.set_result(result)
