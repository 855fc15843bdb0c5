"""Drives the engine core for callers that wait: `LLM`, the command line, the tools and warm-up."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any

from ringattn.config.sampling import SamplingOptions
from ringattn.engine.core import EngineCore, ForwardInterrupted
from ringattn.engine.executor import Executor
from ringattn.engine.outputs import Completion, Delta, RequestOutput
from ringattn.engine.progress import progress_bar
from ringattn.engine.request import Request
from ringattn.engine.step_thread import StepThread
from ringattn.errors import InputError, RequestError, naming_item
from ringattn.tokenizer.token_ids import TokenIds


class BlockingEngine:
    """Several threads may call it. Steps run while any of them waits for a delta, and serve them all."""

    def __init__(self, executor: Executor) -> None:
        self.core = EngineCore(executor)
        self.lock = threading.RLock()
        self._steps = StepThread()
        self._inboxes: dict[Request, deque[Delta]] = {}
        self._abandoned: deque[Request] = deque()
        # False within a call, so that an interrupt at any moment is noticed by the next.
        self._in_order = True
        if executor.runner.device.type == "cuda":
            self.warm_up()

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs `function`, which may use the core, between two steps."""
        with self.lock:
            was_in_order, self._in_order = self._in_order, False
            if not was_in_order:
                self._recover()
            while self._abandoned:
                self.core.abort(self._abandoned.popleft())
            try:
                result = function(*arguments)
            except InputError:
                self._in_order = True
                raise
            except ForwardInterrupted as interrupted:
                self._in_order = True
                raise interrupted.__cause__ or interrupted from None
            self._in_order = True
            return result

    def stream(self, requests: Sequence[Request]) -> Generator[Delta, None, None]:
        """Deltas as they come. A request's error is raised, and leaving early aborts them all."""
        inbox: deque[Delta] = deque()
        unfinished = set(requests)
        prefilled, done = dict.fromkeys(requests, 0), 0
        total = sum(len(request.prompt) for request in requests)

        def step() -> None:
            self.call(lambda: None if inbox else self._step())

        def receive() -> Delta:
            while not inbox:
                if self.lock._is_owned():  # type: ignore[attr-defined]  # so no other thread could step
                    step()
                else:
                    self._steps.run(step)
            delta = inbox.popleft()
            if delta.error:
                raise delta.error
            if delta.finish_reason:
                unfinished.remove(delta.request)
            return delta

        try:
            self.call(self._add, requests, inbox)
            with progress_bar("Prefill", shown=total > self.core.sizing.chunking.batch_tokens) as show:
                while True:
                    delta = receive()
                    done += delta.stats.prefilled_tokens - prefilled[delta.request]
                    prefilled[delta.request] = delta.stats.prefilled_tokens
                    if done == total or not unfinished:
                        break
                    show(done, total)
                    yield delta
            yield delta  # only now that the bar is gone, since its text may be printed
            while unfinished:
                yield receive()
        finally:  # the garbage collector may run this in the middle of a step
            self.abort_later(unfinished)

    def abort_later(self, requests: Iterable[Request]) -> None:
        """Has the next call abort them. It is safe at any moment."""
        self._abandoned.extend(requests)

    def run(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """All of them as one batch, to their ends."""
        outputs = {request: RequestOutput(request) for request in requests}
        with closing(self.stream(requests)) as deltas:
            for delta in deltas:
                outputs[delta.request].add(delta)
        return list(outputs.values())

    def generate(self, tokens: Sequence[int], **sampling: Any) -> Completion:
        return self.run([Request(TokenIds.of(tokens), SamplingOptions(**sampling))])[0].completion()

    def score(self, tokens: Sequence[int], first: int = 1) -> RequestOutput:
        """Its `prompt_scores` are those of the tokens from position `first` on."""
        return self.run([Request(TokenIds.of(tokens), SamplingOptions(max_tokens=0), score_from=first)])[0]

    def reset_prefix_cache(self) -> None:
        self.call(lambda: self.core.kv.cache.clear())

    def warm_up(self) -> None:
        """Runs each kind of step once, so that no request waits for a compiler."""
        chunking = self.core.sizing.chunking
        block = chunking.block_size
        # A chunk and a half gives ragged tiles, whole ones, and merges; then come a short prompt and decodes.
        for count in (3 * chunking.chunk_tokens // 2 + 2 * block + 3, block + 1, 1):
            count = min(count, self.core.longest_sequence - 3)
            if count > 0:
                self.generate([0] * count, max_tokens=3, ignore_eos=True)
            self.reset_prefix_cache()

    def _add(self, requests: Sequence[Request], inbox: deque[Delta]) -> None:
        for index, request in enumerate(requests):
            with naming_item(index, len(requests)):
                self.core.add_request(request)
            self._inboxes[request] = inbox

    def _step(self) -> None:
        for delta in self.core.step():
            if delta.request not in self._inboxes:  # it moves a document's pin, and nobody waits for it
                continue
            self._inboxes[delta.request].append(delta)
            if delta.finish_reason:
                del self._inboxes[delta.request]

    def _recover(self) -> None:
        self.core.reset()
        error = RequestError("This request was lost when another call to the engine was interrupted.")
        for request, inbox in self._inboxes.items():
            inbox.append(Delta.failed(request, error))
        self._inboxes = {}
