"""The costliest input of each route and field, on a service whose memory is capped."""

import asyncio
import json
import socket
import sys
from contextlib import ExitStack
from itertools import islice
from random import Random
from urllib.parse import urlsplit

import pytest
from pytest import approx
from transformers import AutoTokenizer

from benchmarks.common import cap_data
from benchmarks.costly_bodies import COSTLY, WINDOW
from benchmarks.serving import Server
from ringattn.config.server import ServeOptions
from ringattn.server import middleware
from ringattn.server.errors import ApiError
from ringattn.tools.haystack import village_sentences
from tests.helpers.processes import ENVIRONMENT, wait_for
from tests.helpers.tiny import add_tokenizer, expected_scores, make_model, random_tokens

CAP = 1376 * 2**20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_tokenizer(make_model(tmp_path_factory.mktemp("million"), max_position_embeddings=WINDOW))


@pytest.fixture(scope="module")
def server(model):
    # Each thread's stack counts against the cap, and these libraries would start one for each core.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"), "2")
    flags = ["--model", model, "--device=cpu", "--kv-cache-memory=16MiB"]
    with Server(*flags, env=ENVIRONMENT | threads, preexec_fn=cap_data(CAP)) as opened:
        yield opened
        assert "Traceback" not in opened.log


@pytest.mark.parametrize("name", COSTLY)
def test_the_service_outlives_its_costliest_input(server, name):
    costly = COSTLY[name]()
    status, reply = server.call(costly.path, costly.body)
    assert (status, costly.named.encode() in reply) == (costly.status, True), reply[:500]
    assert server.complete([5], max_tokens=2).usage.completion_tokens == 2


def test_a_million_tokens_of_text_go_through(server, model):
    text = "".join(islice(village_sentences(Random(0)), 30_000))[:1_100_000]
    expected = AutoTokenizer.from_pretrained(model).encode(text)
    assert 1_000_000 < len(expected) < WINDOW
    assert json.loads(server.call("/tokenize", json.dumps({"prompt": text}))[1])["tokens"] == expected
    _, reply = server.call("/v1/completions", json.dumps({"prompt": text}))
    assert f"{len(expected):,} prompt tokens".encode() in reply  # only this small KV cache refuses it


def test_an_echoed_prompt_is_scored_once_for_all_choices(server, model):
    prompt, options = random_tokens(600), {"echo": True, "logprobs": 3, "n": 8, "max_tokens": 1}
    whole = server.complete(prompt, **options)
    before = server.metric("cached_tokens_total")
    streamed = [chunk.choices[0] for chunk in server.complete(prompt, stream=True, **options)]
    assert server.metric("cached_tokens_total") - before == 7 * 599  # scoring reuses nothing
    assert len(whole.choices) == len(streamed) == 8
    for choice in (*whole.choices, *streamed):
        assert choice.logprobs.token_logprobs[1:600] == approx(expected_scores(model, prompt), abs=1e-3)
        assert len(choice.logprobs.tokens) == len(choice.logprobs.text_offset) == 601


def test_stalled_uploads_shut_out_only_large_bodies(server):
    address, large = urlsplit(server.url), json.dumps({"prompt": "a", "user": "x" * 30_000_000})
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 33000000\r\n\r\n"
    with ExitStack() as lines:
        for _ in range(16):
            line = lines.enter_context(socket.create_connection((address.hostname, address.port), timeout=60))
            line.sendall(head + b" " * 32_000_000)
        wait_for(lambda: server.call("/tokenize", large)[0] == 429)
        assert server.complete([5], max_tokens=2).usage.completion_tokens == 2
    wait_for(lambda: server.call("/tokenize", large)[0] == 200)


def test_a_body_in_tiny_pieces_counts_with_the_memory_that_they_take(monkeypatch):
    monkeypatch.setattr(middleware, "_CLIENT_MEMORY", 2**21)
    pieces = []

    async def app(scope, receive, send):
        while True:
            pieces.append((await receive())["body"])

    async def two_bytes():
        return {"type": "http.request", "body": bytes(2), "more_body": True}

    guard = middleware.GuardMiddleware(app, ServeOptions(max_body_size="256KiB"))
    with pytest.raises(ApiError, match="no more memory"):
        asyncio.run(guard({"type": "http", "path": "/tokenize", "headers": []}, two_bytes, None))
    assert 2**20 < sys.getsizeof(pieces) + sum(map(sys.getsizeof, pieces)) <= 2**21


@pytest.mark.parametrize("stalls", ["sending", "reading"])
def test_a_silent_client_is_dropped(monkeypatch, stalls):
    monkeypatch.setattr(middleware, "PATIENCE_SECONDS", 0.01)
    ends = []

    async def app(scope, receive, send):
        scope["cleanup"].callback(ends.append, "cleaned")
        try:
            await (receive() if stalls == "sending" else send({}))
        except ApiError as error:
            ends.append(error.status)

    async def never(*_):
        await asyncio.Event().wait()

    guard = middleware.GuardMiddleware(app, ServeOptions())
    asyncio.run(guard({"type": "http", "path": "/tokenize", "headers": []}, never, never))
    assert ends == ([408, "cleaned"] if stalls == "sending" else ["cleaned"])
