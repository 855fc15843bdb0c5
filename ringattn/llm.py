"""The Python interface."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, Self, TypeVar

from ringattn.commands import Reply, Report
from ringattn.engine import RankReport
from ringattn.errors import InputError
from ringattn.progress import progress_bar
from ringattn.request import Completion, Request
from ringattn.scheduler import Scheduler
from ringattn.settings import EngineOptions, SamplingOptions
from ringattn.spec import Prompt
from ringattn.team import Team
from ringattn.text import Message

T = TypeVar("T")


class LLM:
    """A model with its KV cache sharded over a ring of ranks.

    `options` are the fields of `EngineOptions`, and each `sampling` those of `SamplingOptions`.
    Under torchrun every rank makes the same calls and gets the same results; rank 0's arguments count.
    """

    def __init__(self, model: str | os.PathLike[str] | Team, **options: Any) -> None:
        if not isinstance(model, Team):
            model = Team.start(EngineOptions.of({"model": os.fspath(model), **options}))
        self.team, self.rank = model, model.rank
        self._lock = threading.RLock()
        try:
            self._on_rank_0(self._load)
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def generate(self, prompt: Prompt, **sampling: Any) -> Completion:
        """Continue a text or a list of token ids. No chat template is applied."""
        return self._complete(lambda: self.team.spec.tokens(prompt), sampling)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> Completion:
        """Answer a conversation: `[{"role": "user", "content": "..."}]`."""
        return self._complete(lambda: self.team.spec.chat_tokens(messages, chat_template_kwargs), sampling)

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[str]:
        """`generate`'s text, piece by piece."""

        def pieces() -> Iterator[str]:
            yield from self.run(
                Request(self.team.spec, self.team.spec.tokens(prompt), SamplingOptions.of(sampling))
            )

        source = pieces()
        while (piece := self._on_rank_0(lambda: next(source, None))) is not None:
            yield piece

    def score(self, prompt: Prompt) -> list[float]:
        """The log-probability of each token after the first."""

        def logprobs() -> list[float]:
            spec = self.team.spec
            request = Request(spec, spec.tokens(prompt), SamplingOptions(max_tokens=0), score_from=1)
            return [found.logprob for found in self.finish(request).prompt_scores]

        return self._on_rank_0(logprobs)

    def reports(self) -> list[RankReport]:
        """Each rank's share of the KV cache, the bytes that it has sent, and its peak memory."""

        def gather() -> list[dict[str, Any]]:
            with self._lock:
                return [asdict(report) for report in self.team.run(Report())]

        return [RankReport(**figures) for figures in self._on_rank_0(gather)]

    def reset_prefix_cache(self) -> None:
        """Forget earlier prompts, so that the next one starts cold."""

        def reset() -> None:
            with self._lock:
                self.scheduler.drop_cancelled()
                self.scheduler.tree.clear(self.scheduler.in_use)

        self._on_rank_0(reset)

    def close(self) -> None:
        with self._lock:
            self.team.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self.team.__exit__(kind)

    def run(self, request: Request) -> Iterator[str]:
        """On rank 0: drive a request to its end, yielding its text. Leaving early cancels it."""
        with self._lock:
            self.scheduler.submit(request)
        try:
            total = len(request.prompt)
            with progress_bar("Prefill", shown=total > self.scheduler.chunking.batch_tokens) as advance:
                while request.prefilled < total and self._step(request):
                    advance(request.prefilled, total)
            sent = 0
            while sent < len(request.pieces) or self._step(request) or sent < len(request.pieces):
                fresh = request.pieces[sent:]
                sent += len(fresh)
                yield from filter(None, fresh)
        finally:
            request.cancel()
        if request.error:
            raise request.error

    def finish(self, request: Request) -> Request:
        for _ in self.run(request):
            pass
        return request

    def _step(self, request: Request) -> bool:
        """One step of the scheduler, unless the request has finished. Threads share the steps."""
        with self._lock:
            if request.finish_reason:
                return False
            self.scheduler.step()
            return True

    def _load(self) -> None:
        _ = self.team.spec.tokenizer  # a damaged one is refused before the weights load
        self.team.load()
        self.scheduler = Scheduler(self.team)
        if self.team.engine.device.type == "cuda":
            self.scheduler.warm_up()

    def _complete(self, tokens: Callable[[], list[int]], sampling: dict[str, Any]) -> Completion:
        def complete() -> dict[str, Any]:
            return asdict(
                self.finish(Request(self.team.spec, tokens(), SamplingOptions.of(sampling))).completion()
            )

        return Completion(**self._on_rank_0(complete))

    def _on_rank_0(self, call: Callable[[], T]) -> T:
        """Runs `call` on rank 0 while the others follow. Its result or its InputError reaches them all."""
        if self.rank:
            return self.team.follow(until_reply=True)
        if self.team.size == 1 or self.team.followers:
            return call()
        with self._lock:
            try:
                value = call()
            except InputError as error:
                self.team.run(Reply(None, str(error)))
                raise
            except BaseException:
                self.team.abandon()
                raise
            self.team.run(Reply(value))
            return value
