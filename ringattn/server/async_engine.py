"""Runs the scheduler for the server's thread, which hands it requests and calls."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from ringattn.engine.commands import Report
from ringattn.engine.request import Request
from ringattn.errors import InputError, RingError
from ringattn.llm import LLM
from ringattn.server.metrics import Metrics

_IDLE_SECONDS = 1.0  # an idle ring is asked this often whether it is alive


class QueueFullError(Exception):
    pass


class AsyncEngine:
    def __init__(self, llm: LLM, max_queue: int) -> None:
        self.llm, self._scheduler, self._max_queue = llm, llm.scheduler, max_queue
        self.failure: RingError | None = None
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._open: list[Request] = []
        self._lock = threading.RLock()  # nothing enters `_open` or the inbox after a failure
        self.metrics = Metrics(llm, lambda: self.waiting)

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or not self._inbox.empty()

    @property
    def waiting(self) -> int:
        return max(0, sum(not request.finish_reason for request in self._open) - len(self._scheduler.running))

    def check_room(self) -> None:
        if self.failure:
            raise self.failure
        if self.waiting >= self._max_queue:
            raise QueueFullError(f"{self._max_queue} requests are waiting already. Try again later.")

    def submit(self, requests: list[Request]) -> None:
        """Requests that have passed the scheduler's `check_fit`."""
        with self._lock:
            self.check_room()
            self._open = self._open + requests
            for request in requests:
                request.start_clock()
            self.post(lambda: self._scheduler.waiting.extend(requests))

    def post(self, function: Callable[[], Any]) -> Future[Any]:
        """Has `function` run between two steps."""
        with self._lock:
            if self.failure:
                raise self.failure
            self._inbox.put((function, future := Future[Any]()))
            return future

    async def call(self, function: Callable[[], Any]) -> Any:
        return await asyncio.shield(asyncio.wrap_future(self.post(function)))

    def run(self, goes_on: Callable[[], bool]) -> None:
        reason = "The service is shutting down."
        try:
            while goes_on():
                self._run_calls()
                if self._scheduler.busy:
                    self._scheduler.step()
                    self._account()
        except Exception as error:
            reason = (
                str(error) if isinstance(error, RingError) else "The service has failed. Its log says why."
            )
            raise
        finally:
            self._fail(RingError(reason))

    def _run_calls(self) -> None:
        if not self.busy:
            try:
                self._run_call(*self._inbox.get(timeout=_IDLE_SECONDS))
            except Empty:
                self.llm.executor.run(Report())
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
            self.metrics.measure_cache()
            future.set_result(result)

    def _account(self) -> None:
        with self._lock:
            ended = [request for request in self._open if request.finish_reason]
            self._open = [request for request in self._open if not request.finish_reason]
        for request in ended:
            self.metrics.count(request)
        self.metrics.measure_cache()

    def _fail(self, failure: RingError) -> None:
        with self._lock:
            self.failure = failure
        for request in self._open:
            if not request.finish_reason:
                request.finish("error", failure)
        with suppress(Empty):
            while True:
                self._inbox.get_nowait()[1].set_exception(failure)
