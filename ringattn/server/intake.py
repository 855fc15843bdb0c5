"""From a body to checked requests. It may tokenize megabytes, so it runs outside the server's thread."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ringattn.config.sampling import SamplingOptions, checkpoint_sampling
from ringattn.documents.prefix import DocumentPrefix, chat_tokens, prompt_tokens
from ringattn.documents.store import DocumentStore, Entry
from ringattn.engine.core import EngineCore
from ringattn.engine.request import Request
from ringattn.errors import InputError, naming_item
from ringattn.server.choices import ChatChoice, Choice, Echo, Speller, TextChoice
from ringattn.server.encoded import Bytes, Encoded, add_items, json_parts
from ringattn.server.protocol import (
    MOST_CHOICES,
    Body,
    ChatBody,
    ChatMessage,
    CompletionBody,
    DocumentBody,
    Generation,
    StreamOptions,
    TokenizeBody,
)
from ringattn.tokenizer.token_ids import TokenIds
from ringattn.tokenizer.tokenizer import Limit

_MOST_TOKENS = 2**22  # in a call, unless one prompt may have more
_MOST_LISTED = 2**22  # echoed or scored tokens in a reply, with their alternatives
_MOST_DOCUMENTS, _MOST_DOCUMENT_BYTES = 20_000, 2**30
_SAMPLING = {"temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop", "ignore_eos"}


class Call(NamedTuple):
    """All that is kept of a body."""

    choices: Sequence[Choice]
    stream: StreamOptions | None
    pin: Callable[[], None] | None  # for the engine's thread: has a named document's pin serve this call


class Intake:
    def __init__(self, core: EngineCore, store: DocumentStore) -> None:
        self._core, self._store, self._processor = core, store, core.processor
        self._speller = Speller(core.processor.tokenizer)
        self._defaults = {"temperature": 1.0} | checkpoint_sampling(core.config.checkpoint.generation_config)
        self.most_tokens = max(_MOST_TOKENS, core.config.max_model_len)
        if core.processor.tokenizer:
            _ = core.processor.tokenizer.controls.twin  # making it holds the GIL for up to a second

    def reads_whole_document(self, body: Body) -> bool:
        """Whether it needs all the text of a document that it names, however short it is itself."""
        if not isinstance(body, ChatBody | CompletionBody):
            return False
        if not (document := self._store.prefix(body.document)):
            return False
        ending, processor = document.ending, self._processor
        if isinstance(body, ChatBody):
            return not ending.begins(
                ending.chat_tokens(processor, _dumped(body.messages), body.template_options)
            )
        if body.echo or document.text is None:
            return body.echo
        return not all(
            ending.begins(ending.prompt_tokens(processor, one)) for one in body.prompts[:MOST_CHOICES]
        )

    def complete(self, body: CompletionBody) -> Call:
        if len(body.prompts) * body.n > MOST_CHOICES:
            raise InputError(f"Prompts times n may be at most {MOST_CHOICES}.")
        document, call = self._store.prefix(body.document), object()
        prompts = self._prompts(body.prompts, document)
        sampling = self._sampling(body, 16 if body.max_tokens is None else body.max_tokens)
        self._check_reply(body, prompts, body.echo, sampling.max_tokens, body.logprobs)
        scored = body.echo and body.logprobs is not None
        choices: list[Choice] = []
        for given, tokens in zip(body.prompts, prompts, strict=True):
            first = Request(tokens, sampling, body.logprobs, 1 if scored else None, call=call)
            requests, echo = self._repeated(first, body.n), None
            if body.echo:
                text = given if isinstance(given, str) and document is None else self._text(tokens)
                echo = Echo(self._speller, tokens, text, scored)
            for request in requests:
                choices.append(TextChoice(len(choices), request, self._speller, echo))
        return self._call(body, choices)

    def chat(self, body: ChatBody) -> Call:
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        limits = {limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None}
        if len(limits) > 1:
            raise InputError("max_tokens and max_completion_tokens differ. Give one of them.")
        document, top = self._store.prefix(body.document), (body.top_logprobs or 0) if body.logprobs else None
        tokens = chat_tokens(self._processor, _dumped(body.messages), body.template_options, document)
        self._check_reply(body, [tokens], False, max(limits, default=0), top)
        max_tokens = limits.pop() if limits else max(1, self._core.longest_sequence - len(tokens))
        requests = self._repeated(Request(tokens, self._sampling(body, max_tokens), top), body.n)
        return self._call(body, [ChatChoice(request.choice, request, self._speller) for request in requests])

    def tokenize(self, body: TokenizeBody) -> list[Bytes]:
        """The reply. It counts past the model's limit, since clients count tokens to stay within it."""
        tokenizer, limit = self._processor.require_tokenizer(), Limit(self.most_tokens, self._too_many_tokens)
        if body.messages and body.prompt is None:
            tokens = tokenizer.encode_chat(_dumped(body.messages), body.template_options, limit)
        elif body.prompt is not None and not body.messages:
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens, limit)
        else:
            raise InputError("Give either prompt or messages.")
        if len(tokens) > limit.tokens:
            raise limit.refusal(len(tokens))
        listed, at_once = bytearray(), 2**16  # other threads get their turn in between
        for first in range(0, len(tokens), at_once):
            add_items(listed, tokens[first : first + at_once])
        window = self._core.config.max_model_len
        return json_parts({"count": len(tokens), "max_model_len": window, "tokens": Encoded.array(listed)})

    def document(self, body: DocumentBody) -> tuple[Entry, Request]:
        prefix = DocumentPrefix.of(self._processor, body.text, body.system, body.raw)
        entries = self._store.entries()
        prefixes = [prefix, *(entry.prefix for entry in entries if entry.prefix)]
        size = sum(
            sys.getsizeof(one.text) + sys.getsizeof(one.system) + one.tokens.nbytes for one in prefixes
        )
        if len(entries) >= _MOST_DOCUMENTS or size > _MOST_DOCUMENT_BYTES:
            raise InputError(
                f"The service holds at most {_MOST_DOCUMENTS:,} documents, with 1 GiB of text and tokens. "
                "Delete some."
            )
        return self._store.create(prefix)

    def _prompts(self, given: list[Any], document: DocumentPrefix | None) -> list[TokenIds]:
        if document and len(given) > 1:
            document = document.for_raw_prompts(self._processor)
        prompts, own_tokens = [], 0
        for index, prompt in enumerate(given):
            with naming_item(index, len(given)):
                prompts.append(tokens := prompt_tokens(self._processor, prompt, document))
            own_tokens += len(tokens.tail) if document and tokens.head is document.tokens else len(tokens)
            if own_tokens > self.most_tokens:
                raise self._too_many_tokens(own_tokens * len(given) // (index + 1))
        return prompts

    def _too_many_tokens(self, estimate: int) -> InputError:
        return InputError(f"A call may have at most {self.most_tokens:,} tokens, not about {estimate:,}.")

    def _check_reply(
        self, body: Generation, prompts: list[TokenIds], echo: bool, max_tokens: int, top: int | None
    ) -> None:
        """A stream's answers do not count, since they leave as they come."""
        listed = sum(map(len, prompts)) if echo else 0
        if top is not None and not body.stream:
            listed += sum(min(max_tokens, self._core.config.max_model_len - len(one)) for one in prompts)
        listed *= body.n * (1 + (top or 0))
        if listed > _MOST_LISTED:
            raise InputError(
                f"The reply could list {listed:,} echoed or scored tokens and alternatives, and may list "
                f"at most {_MOST_LISTED:,}. Ask for fewer choices, alternatives or tokens.",
            )

    def _text(self, tokens: TokenIds) -> str:
        tokenizer = self._processor.tokenizer
        return tokenizer.decode_long(tokens.tolist()) if tokenizer else ""

    def _sampling(self, body: Generation, max_tokens: int) -> SamplingOptions:
        given = body.model_dump(include=_SAMPLING, exclude_none=True)
        return SamplingOptions.of(self._defaults | given | {"max_tokens": max_tokens})

    def _repeated(self, first: Request, count: int) -> list[Request]:
        """The `n` requests for one prompt. They share its tokens and their call, and the first scores it."""
        self._core.check_request(first)
        return [first, *(replace(first, choice=choice, score_from=None) for choice in range(1, count))]

    def _call(self, body: Generation, choices: Sequence[Choice]) -> Call:
        pin = None
        if body.document and (form := self._store.form_for(body.document, choices[0].request.prompt)):
            pin = partial(self._store.pin, body.document, form)
        return Call(choices, body.stream_options if body.stream else None, pin)


def _dumped(messages: list[ChatMessage]) -> list[dict[str, Any]]:
    return [message.plain() for message in messages]
