"""The Python interface."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

from ringattn.config.engine import EngineOptions
from ringattn.config.sampling import SamplingOptions
from ringattn.documents.prefix import DocumentPrefix
from ringattn.documents.store import Document, DocumentStore
from ringattn.engine.commands import Reply, Report
from ringattn.engine.executor import Executor
from ringattn.engine.model_runner import RankReport
from ringattn.engine.progress import progress_bar
from ringattn.engine.request import Completion, Request
from ringattn.engine.scheduler import Scheduler
from ringattn.errors import InputError
from ringattn.tokenizer.inputs import Prompt
from ringattn.tokenizer.tokenizer import Message

T = TypeVar("T")


class LLM:
    """A model with its KV cache sharded over a ring of ranks.

    `options` are the fields of `EngineOptions`, and each `sampling` those of `SamplingOptions`.
    Under torchrun every rank makes the same calls and gets the same results; rank 0's arguments count.
    """

    def __init__(self, model: str | os.PathLike[str] | Executor, **options: Any) -> None:
        if not isinstance(model, Executor):
            model = Executor.start(EngineOptions.of({"model": os.fspath(model), **options}))
        self.executor, self.rank = model, model.rank
        self._lock = threading.RLock()
        try:
            self._on_rank_0(self._load)
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def generate(
        self, prompt: Prompt, *, document: Document | str | None = None, **sampling: Any
    ) -> Completion:
        """Continue a text or token ids, after `document` if one is given. No template is applied."""
        return self._complete(lambda: self.prompt_tokens(prompt, document), sampling)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        document: Document | str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> Completion:
        """Answer a conversation: `[{"role": "user", "content": "..."}]`. `document` comes first."""
        return self._complete(lambda: self.chat_tokens(messages, chat_template_kwargs, document), sampling)

    def stream(
        self, prompt: Prompt, *, document: Document | str | None = None, **sampling: Any
    ) -> Iterator[str]:
        """`generate`'s text, piece by piece."""

        def pieces() -> Iterator[str]:
            tokens = self.prompt_tokens(prompt, document)
            yield from self.run(Request(self.executor.processor, tokens, SamplingOptions.of(sampling)))

        source = pieces()
        while (piece := self._on_rank_0(lambda: next(source, None))) is not None:
            yield piece

    def score(self, prompt: Prompt) -> list[float]:
        """The log-probability of each token after the first."""
        return self._on_rank_0(lambda: [found.logprob for found in self.scored(prompt).prompt_scores])

    def add_document(self, source: Prompt, *, system: str | None = None, raw: bool = False) -> Document:
        """Prefill a text, or token ids, and keep its KV until it is deleted. `raw` is for `generate`."""
        return self._document(
            lambda: self.pin(DocumentPrefix.of(self.executor.processor, source, system, raw))
        )

    def documents(self) -> list[Document]:
        listed = self._locked(lambda: [asdict(self.store.describe(name)) for name in self.store.contents])
        return [Document(**facts) for facts in listed]

    def delete_document(self, document: Document | str) -> None:
        self._locked(lambda: self.store.delete(_name(document)))

    def save_document(self, document: Document | str, folder: str | os.PathLike[str]) -> None:
        """Write the document and its KV to a new folder, which every rank must see."""
        self._locked(lambda: self.store.save(_name(document), Path(folder)))

    def load_document(self, folder: str | os.PathLike[str]) -> Document:
        """Pin a saved document, on any number of ranks."""

        def load() -> str:
            with self._lock:
                return self.store.load(Path(folder))

        return self._document(load)

    def reports(self) -> list[RankReport]:
        """Each rank's share of the KV cache, the bytes that it has sent, and its peak memory."""
        gathered = self._locked(lambda: [asdict(report) for report in self.executor.run(Report())])
        return [RankReport(**figures) for figures in gathered]

    def reset_prefix_cache(self) -> None:
        """Forget earlier prompts, so that the next one starts cold. Documents stay."""

        def reset() -> None:
            self.scheduler.drop_cancelled()
            self.scheduler.tree.clear(self.scheduler.in_use)

        self._locked(reset)

    def close(self) -> None:
        with self._lock:
            self.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self.executor.__exit__(kind)

    # The rest is for rank 0 alone: the command line, the service and the evaluations build on it.

    def prompt_tokens(self, prompt: Prompt, document: Document | str | None) -> list[int]:
        if document is None:
            return self.executor.processor.tokens(prompt)
        return self.store.content(_name(document)).prompt_tokens(self.executor.processor, prompt)

    def chat_tokens(
        self, messages: Sequence[Message], options: dict[str, Any] | None, document: Document | str | None
    ) -> list[int]:
        if document is None:
            return self.executor.processor.chat_tokens(messages, options)
        return self.store.content(_name(document)).chat_tokens(self.executor.processor, messages, options)

    def scored(self, prompt: Prompt, first: int = 1) -> Request:
        processor = self.executor.processor
        return self.finish(
            Request(processor, processor.tokens(prompt), SamplingOptions(max_tokens=0), score_from=first)
        )

    def pin(self, content: DocumentPrefix) -> str:
        name = self.finish(self.store.pinning(content)).pin
        assert name
        with self._lock:
            self.store.contents[name] = content
        return name

    def run(self, request: Request) -> Iterator[str]:
        """Drive a request to its end, yielding its text. Leaving early cancels it."""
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
        _ = self.executor.processor.tokenizer  # a damaged one is refused before the weights load
        self.executor.load()
        self.scheduler = Scheduler(self.executor)
        self.store = DocumentStore(self.executor, self.scheduler)
        if self.executor.runner.device.type == "cuda":
            self.scheduler.warm_up()

    def _complete(self, tokens: Callable[[], list[int]], sampling: dict[str, Any]) -> Completion:
        def complete() -> dict[str, Any]:
            return asdict(
                self.finish(
                    Request(self.executor.processor, tokens(), SamplingOptions.of(sampling))
                ).completion()
            )

        return Completion(**self._on_rank_0(complete))

    def _document(self, make: Callable[[], str]) -> Document:
        return Document(**self._on_rank_0(lambda: asdict(self.store.describe(make()))))

    def _locked(self, call: Callable[[], T]) -> T:
        with self._lock:
            return self._on_rank_0(call)

    def _on_rank_0(self, call: Callable[[], T]) -> T:
        """Runs `call` on rank 0 while the others follow. Its result or its InputError reaches them all."""
        if self.rank:
            return self.executor.serve(until_reply=True)
        if self.executor.size == 1 or self.executor.workers:
            return call()
        with self._lock:
            try:
                value = call()
            except InputError as error:
                self.executor.run(Reply(None, str(error)))
                raise
            except BaseException:
                self.executor.abandon()
                raise
            self.executor.run(Reply(value))
            return value


def _name(document: Document | str) -> str:
    return document.id if isinstance(document, Document) else document
