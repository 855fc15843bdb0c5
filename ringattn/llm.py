"""The Python interface."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

from ringattn.config.engine import EngineOptions
from ringattn.config.sampling import SamplingOptions
from ringattn.documents.prefix import DocumentPrefix, chat_tokens, prompt_tokens
from ringattn.documents.store import Document, DocumentStore, follow_prompt, prefill_document
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.commands import Reply
from ringattn.engine.executor import Executor
from ringattn.engine.model_runner import RankReport
from ringattn.engine.outputs import Completion, RequestOutput
from ringattn.engine.request import Request
from ringattn.errors import InputError, RequestError, naming_item
from ringattn.tokenizer.chat_template import Message
from ringattn.tokenizer.inputs import Prompt
from ringattn.tokenizer.token_ids import TokenIds

Conversation = Sequence[Message]


class LLM:
    """A model with its KV cache sharded over a ring of ranks.

    `options` are the fields of `EngineOptions`, and each `sampling` those of `SamplingOptions`.
    Under torchrun every rank makes the same calls and gets the same results; rank 0's arguments count.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._executor = Executor.start(EngineOptions.of({"model": os.fspath(model), **options}))
        self.rank = self._executor.rank
        self._lock = threading.RLock()  # rank 0's becomes the engine's
        try:
            self._on_rank_0(self._load)
        except BaseException as error:
            self.__exit__(type(error))
            raise

    @overload
    def generate(
        self, prompt: Prompt, *, document: Document | str | None = None, **sampling: Any
    ) -> Completion: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, document: Document | str | None = None, **sampling: Any
    ) -> list[Completion]: ...

    def generate(
        self, prompt: Prompt | Sequence[Prompt], *, document: Document | str | None = None, **sampling: Any
    ) -> Completion | list[Completion]:
        """Continue a text or token ids, after `document` if one is given. No template is applied.

        A list of such prompts runs as one batch, and gives a list of completions in the same order.
        """
        tokenize = partial(self._prompt_tokens, document=document)
        return self._complete(prompt, tokenize, document, sampling, _is_prompt)

    @overload
    def chat(
        self,
        messages: Conversation,
        *,
        document: Document | str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> Completion: ...

    @overload
    def chat(
        self,
        messages: Sequence[Conversation],
        *,
        document: Document | str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Completion]: ...

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        document: Document | str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> Completion | list[Completion]:
        """Answer a conversation: `[{"role": "user", "content": "..."}]`. `document` comes first.

        A list of conversations runs as one batch, and gives a list of completions in the same order.
        """

        def tokenize(one: Conversation) -> TokenIds:
            return chat_tokens(self._executor.processor, one, chat_template_kwargs, self._prefix(document))

        return self._complete(
            messages, tokenize, document, sampling, lambda item: isinstance(item, list | tuple)
        )

    def stream(
        self, prompt: Prompt, *, document: Document | str | None = None, **sampling: Any
    ) -> Iterator[str]:
        """`generate`'s text, piece by piece."""

        def pieces() -> Iterator[str]:
            tokens = self._prompt_tokens(prompt, document)
            if document is not None:
                follow_prompt(self._engine, self._store, _id(document), tokens)
            request = Request(tokens, SamplingOptions.of(sampling))
            yield from (delta.text for delta in self._engine.stream([request]) if delta.text)

        source = pieces()
        while (piece := self._on_rank_0(lambda: next(source, None))) is not None:
            yield piece

    def score(self, prompt: Prompt) -> list[float]:
        """The log-probability of each token after the first."""

        def score() -> list[float]:
            output = self._engine.score(self._executor.processor.tokens(prompt))
            return [found.logprob for found in output.prompt_scores]

        return self._on_rank_0(score)

    def add_document(self, source: Prompt, *, system: str | None = None, raw: bool = False) -> Document:
        """Prefill a text, or token ids, and keep its KV until it is deleted. `raw` is for `generate`."""

        def add() -> dict[str, Any]:
            prefix = DocumentPrefix.of(self._executor.processor, source, system, raw)
            return asdict(prefill_document(self._engine, self._store, prefix))

        return Document(**self._on_rank_0(add))

    def documents(self) -> list[Document]:
        listed = self._on_rank_0(lambda: [asdict(entry.document) for entry in self._store.entries()])
        return [Document(**facts) for facts in listed]

    def delete_document(self, document: Document | str) -> None:
        self._on_rank_0(lambda: self._engine.call(self._store.delete, _id(document)))

    def save_document(self, document: Document | str, folder: str | os.PathLike[str]) -> None:
        """Write the document and its KV to a new folder, which every rank must see."""
        self._on_rank_0(lambda: self._engine.call(self._store.save, _id(document), Path(folder)))

    def load_document(self, folder: str | os.PathLike[str]) -> Document:
        """Pin a saved document, on any number of ranks."""
        facts = self._on_rank_0(lambda: asdict(self._engine.call(self._store.load, Path(folder)).document))
        return Document(**facts)

    def reports(self) -> list[RankReport]:
        """Each rank's share of the KV cache, the bytes that it has sent, and its peak memory."""
        gathered = self._on_rank_0(lambda: list(map(asdict, self._engine.call(self._engine.core.reports))))
        return [RankReport(**figures) for figures in gathered]

    def reset_prefix_cache(self) -> None:
        """Forget earlier prompts, so that the next one starts cold. Documents stay."""
        self._on_rank_0(lambda: self._engine.reset_prefix_cache())

    def close(self) -> None:
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._executor.__exit__(kind)

    def _load(self) -> None:
        self._engine = BlockingEngine(self._executor)
        self._store, self._lock = DocumentStore(self._engine.core), self._engine.lock

    def _prefix(self, document: Document | str | None) -> DocumentPrefix | None:
        return None if document is None else self._store.prefix(_id(document))

    def _prompt_tokens(self, prompt: Prompt, document: Document | str | None) -> TokenIds:
        return prompt_tokens(self._executor.processor, prompt, self._prefix(document))

    def _run(self, prompts: list[TokenIds], options: SamplingOptions) -> list[RequestOutput]:
        call = object()
        return self._engine.run([Request(prompt, options, call=call) for prompt in prompts])

    def _run_on(self, name: str, prompts: list[TokenIds], options: SamplingOptions) -> list[RequestOutput]:
        """As one batch, but those that need this document's pin moved come after the others."""
        pinned = self._store.prefix(name)
        forms = [self._store.form_for(name, prompt) or pinned for prompt in prompts]
        outputs: dict[int, RequestOutput] = {}
        for form in sorted(set(forms), key=lambda form: form is not pinned):
            if form:
                self._engine.call(self._store.pin, name, form)
            indices = [index for index, own in enumerate(forms) if own is form]
            batch = self._run([prompts[index] for index in indices], options)
            outputs.update(zip(indices, batch, strict=True))
        return [outputs[index] for index in range(len(prompts))]

    def _complete(
        self,
        given: Any,
        tokenize: Callable[[Any], TokenIds],
        document: Document | str | None,
        sampling: dict[str, Any],
        is_one: Callable[[Any], bool],
    ) -> Completion | list[Completion]:
        """`given` is a list of inputs if its first item `is_one`, and else an input itself."""

        def complete() -> Any:
            options = SamplingOptions.of(sampling)
            inputs = given.tolist() if hasattr(given, "tolist") else given
            is_list = isinstance(inputs, list | tuple) and len(inputs) > 0 and is_one(inputs[0])
            items, prompts = inputs if is_list else [inputs], []
            for index, item in enumerate(items):
                with naming_item(index, len(items)):
                    prompts.append(tokenize(item))
            if document is None:
                outputs = self._run(prompts, options)
            else:
                outputs = self._run_on(_id(document), prompts, options)
            completions = [vars(output.completion()) for output in outputs]
            return completions if is_list else completions[0]

        result = self._on_rank_0(complete)
        return [Completion(**facts) for facts in result] if isinstance(result, list) else Completion(**result)

    def _on_rank_0[T](self, call: Callable[[], T]) -> T:
        """Runs `call` on rank 0 while the others serve it. Its result, or its error, reaches them all."""
        executor = self._executor
        if self.rank:
            return executor.serve(until_reply=True)
        if executor.size == 1 or executor.workers:
            return call()
        with self._lock:
            try:
                value = call()
            except (InputError, RequestError) as error:
                executor.run(Reply.of_error(error))
                raise
            except BaseException:
                executor.abandon()
                raise
            executor.run(Reply(value))
            return value


def _is_prompt(item: Any) -> bool:
    """Rather than a token id."""
    return isinstance(item, str | list | tuple | range) or getattr(item, "ndim", 0) > 0


def _id(document: Document | str) -> str:
    if not isinstance(document, Document | str):
        raise InputError(f"A document is named by a Document or by its id, not by {document!r:.100}.")
    return document.id if isinstance(document, Document) else document
