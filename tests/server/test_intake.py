"""Slow work on one body holds up no other. The server runs in this process, where it can be held."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import Request, urlopen

import pytest
import uvicorn

from ringattn.config.server import ServeOptions
from ringattn.documents.prefix import DocumentPrefix
from ringattn.documents.store import DocumentStore, prefill_document
from ringattn.server import middleware
from ringattn.server.app import build_app
from ringattn.server.async_engine import AsyncEngine
from ringattn.server.connections import ImpatientProtocol
from ringattn.tokenizer.tokenizer import Tokenizer
from tests.helpers.engines import open_engine
from tests.helpers.processes import wait_for

TEXT = "One mill, one ferry. " * 120


@contextmanager
def service(model):
    """Its address, its uvicorn, and the id of a document for chats."""
    with open_engine(model, chunk_size=2048, block_size=64) as blocking, ThreadPoolExecutor(2) as threads:
        store, engine = DocumentStore(blocking.core), AsyncEngine(blocking.core, 128)
        document = prefill_document(blocking, store, DocumentPrefix.of(blocking.core.processor, TEXT))
        app, listener = build_app(engine, store, ServeOptions()), socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, http=ImpatientProtocol, log_config=None))
        threads.submit(server.run, [listener])
        threads.submit(engine.run)
        try:
            yield listener.getsockname(), server, document.id
        finally:
            server.should_exit = True
            engine.stop()


def post(address, path, **fields):
    body = json.dumps(fields | {"max_tokens": 1}).encode()
    request = Request(
        f"http://{address[0]}:{address[1]}/v1/{path}", body, {"Content-Type": "application/json"}
    )
    with urlopen(request, timeout=30) as reply:
        return json.load(reply)


@pytest.fixture
def held(monkeypatch):
    """The long raw texts that have begun to be tokenized, and the event for which they wait."""
    texts, go_on, encode = [], threading.Event(), Tokenizer.encode

    def slowly(tokenizer, text, *args, **kwargs):
        if len(text) >= len(TEXT):
            texts.append(text)
            go_on.wait(30)
        return encode(tokenizer, text, *args, **kwargs)

    monkeypatch.setattr(Tokenizer, "encode", slowly)
    yield texts, go_on
    go_on.set()


def test_short_bodies_that_need_a_whole_document_do_not_hold_up_others(chatty, held):
    texts, go_on = held
    with service(chatty) as (address, server, document), ThreadPoolExecutor(6) as clients:
        slow = [
            clients.submit(post, address, "completions", document=document, prompt=["a", "b"])
            for _ in range(6)
        ]
        wait_for(lambda: len(server.server_state.tasks) == 6 and len(texts) >= 2)
        question = [{"role": "user", "content": "Why?"}]
        assert post(address, "chat/completions", document=document, messages=question)["choices"]
        assert len(texts) == 2
        go_on.set()
        assert [len(call.result()["choices"]) for call in slow] == [2] * 6 and len(texts) == 6


def test_the_body_of_a_client_that_has_left_is_not_tokenized(chatty, held):
    texts, go_on = held
    body = json.dumps({"prompt": TEXT}).encode().ljust(2**22 + 1)
    head = "POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with service(chatty) as (address, server, _):
        for _ in range(3):
            with socket.create_connection(address) as line:
                line.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
                wait_for(lambda: texts and server.server_state.tasks)
            wait_for(lambda: not server.server_state.tasks)
        go_on.set()
        assert post(address, "completions", prompt="a", user="x" * 2**22)["choices"]  # behind them
    assert len(texts) == 1


def test_a_connection_that_never_finishes_its_headers_is_closed(chatty, monkeypatch):
    monkeypatch.setattr(middleware, "PATIENCE_SECONDS", 0.1)
    with service(chatty) as (address, _, _), socket.create_connection(address, timeout=30) as line:
        line.sendall(b"POST /tokenize HTTP/1.1\r\nHo")
        assert line.recv(9) == b""
