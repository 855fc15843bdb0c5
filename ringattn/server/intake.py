"""From a body to checked requests. It may tokenize megabytes, so it runs outside the server's thread."""

from ringattn.config.sampling import SamplingOptions
from ringattn.engine.request import Request
from ringattn.errors import InputError
from ringattn.llm import LLM
from ringattn.server.choices import ChatChoice, TextChoice
from ringattn.server.protocol import MOST_CHOICES, ChatBody, CompletionBody, Generation, TokenizeBody


def text_choices(llm: LLM, body: CompletionBody) -> list[TextChoice]:
    if len(body.prompts) * body.n > MOST_CHOICES:
        raise InputError(f"Prompts times n may be at most {MOST_CHOICES}.")
    choices: list[TextChoice] = []
    for prompt in body.prompts:
        tokens, tokenizer = llm.prompt_tokens(prompt, body.document), llm.executor.processor.tokenizer
        echo = None
        if body.echo and isinstance(prompt, str) and body.document is None:
            echo = prompt
        elif body.echo:
            echo = tokenizer.decode(tokens) if tokenizer else ""
        for request in _requests(llm, body, tokens, 16 if body.max_tokens is None else body.max_tokens):
            request.top_logprobs = body.logprobs
            request.score_from = 1 if body.echo and body.logprobs is not None else None
            choices.append(TextChoice(len(choices), request, echo))
    return choices


def chat_choices(llm: LLM, body: ChatBody) -> list[ChatChoice]:
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise InputError("max_tokens and max_completion_tokens differ. Give one of them.")
    tokens = llm.chat_tokens(
        [message.plain() for message in body.messages], body.chat_template_kwargs, body.document
    )
    limit = next((limit for limit in limits if limit is not None), llm.scheduler.answer_room(len(tokens)))
    requests = _requests(llm, body, tokens, limit)
    for request in requests:
        request.top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
    return [ChatChoice(index, request) for index, request in enumerate(requests)]


def tokenize(llm: LLM, body: TokenizeBody) -> list[int]:
    """Also past the model's limit, since clients count tokens to stay within it."""
    tokenizer = llm.executor.processor.require_tokenizer()
    if body.messages and body.prompt is None:
        messages = [message.plain() for message in body.messages]
        return tokenizer.encode_chat(messages, body.chat_template_kwargs, lambda characters: None)
    if body.messages or body.prompt is None:
        raise InputError("Give either prompt or messages.")
    return tokenizer.encode(body.prompt, body.add_special_tokens)


def _requests(llm: LLM, body: Generation, tokens: list[int], max_tokens: int) -> list[Request]:
    shared = body.model_dump(include={"temperature", "top_p", "top_k", "stop", "ignore_eos"})
    seeds = [None if body.seed is None else body.seed + index for index in range(body.n)]
    requests = [
        Request(llm.executor.processor, tokens, SamplingOptions(**shared, seed=seed, max_tokens=max_tokens))
        for seed in seeds
    ]
    llm.scheduler.check_fit(requests[0])
    return requests
