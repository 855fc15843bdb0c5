"""From a body to checked requests. It may tokenize megabytes, so it runs outside the server's thread."""

from dataclasses import replace

from ringattn.config.sampling import SamplingOptions
from ringattn.documents.prefix import DocumentPrefix, chat_tokens, prompt_tokens
from ringattn.engine.core import EngineCore
from ringattn.engine.request import Request
from ringattn.errors import InputError
from ringattn.server.choices import ChatChoice, TextChoice
from ringattn.server.protocol import MOST_CHOICES, ChatBody, CompletionBody, Generation, TokenizeBody
from ringattn.tokenizer.inputs import InputProcessor


def text_choices(core: EngineCore, body: CompletionBody, document: DocumentPrefix | None) -> list[TextChoice]:
    if len(body.prompts) * body.n > MOST_CHOICES:
        raise InputError(f"Prompts times n may be at most {MOST_CHOICES}.")
    tokenizer, call = core.processor.tokenizer, object()
    sampling = _sampling(body, 16 if body.max_tokens is None else body.max_tokens)
    score_from = 1 if body.echo and body.logprobs is not None else None
    choices: list[TextChoice] = []
    for prompt in body.prompts:
        tokens = prompt_tokens(core.processor, prompt, document)
        echo = None
        if body.echo and isinstance(prompt, str) and document is None:
            echo = prompt
        elif body.echo:
            echo = tokenizer.decode(tokens.tolist()) if tokenizer else ""
        first = Request(tokens, sampling, body.logprobs, score_from, call=call)
        for request in _repeated(core, first, body.n):
            choices.append(TextChoice(len(choices), request, tokenizer, echo))
    return choices


def chat_choices(core: EngineCore, body: ChatBody, document: DocumentPrefix | None) -> list[ChatChoice]:
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.")
    limits = {limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None}
    if len(limits) > 1:
        raise InputError("max_tokens and max_completion_tokens differ. Give one of them.")
    messages = [message.plain() for message in body.messages]
    tokens = chat_tokens(core.processor, messages, body.chat_template_kwargs, document)
    max_tokens = limits.pop() if limits else max(1, core.longest_sequence - len(tokens))
    first = Request(tokens, _sampling(body, max_tokens), (body.top_logprobs or 0) if body.logprobs else None)
    requests = _repeated(core, first, body.n)
    return [ChatChoice(index, request, core.processor.tokenizer) for index, request in enumerate(requests)]


def tokenize(processor: InputProcessor, body: TokenizeBody) -> list[int]:
    """Also past the model's limit, since clients count tokens to stay within it."""
    tokenizer = processor.require_tokenizer()
    if body.messages and body.prompt is None:
        messages = [message.plain() for message in body.messages]
        return tokenizer.encode_chat(messages, body.chat_template_kwargs, lambda characters: None)
    if body.messages or body.prompt is None:
        raise InputError("Give either prompt or messages.")
    return tokenizer.encode(body.prompt, body.add_special_tokens)


def _sampling(body: Generation, max_tokens: int) -> SamplingOptions:
    given = body.model_dump(include={"temperature", "top_p", "top_k", "seed", "stop", "ignore_eos"})
    return SamplingOptions(**given, max_tokens=max_tokens)


def _repeated(core: EngineCore, first: Request, count: int) -> list[Request]:
    """The `n` requests for one prompt. They share its tokens and their call, and each has its own seed."""
    core.check_request(first)
    seed = first.sampling.seed
    seeds = [None if seed is None else seed + index for index in range(count)]
    return [replace(first, sampling=replace(first.sampling, seed=seed)) for seed in seeds]
