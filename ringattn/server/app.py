"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI
from fastapi import Request as Connection
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from ringattn.config.server import ServeOptions
from ringattn.documents.prefix import DocumentPrefix
from ringattn.documents.store import DocumentStore, Entry
from ringattn.errors import InputError, NotFoundError, RequestError, RingError
from ringattn.server import intake
from ringattn.server.async_engine import AsyncEngine, QueueFullError
from ringattn.server.choices import Json
from ringattn.server.middleware import GuardMiddleware, error_response, status_of
from ringattn.server.protocol import (
    ChatBody,
    CompletionBody,
    DocumentBody,
    DocumentObject,
    ErrorBody,
    TokenizeBody,
    explain,
)
from ringattn.server.responses import Answer

T = TypeVar("T")

_MAY_STREAM: Any = {200: {"content": {"text/event-stream": {}}}}


def build_app(engine: AsyncEngine, store: DocumentStore, options: ServeOptions) -> FastAPI:
    core, processor, config = engine.core, engine.core.processor, engine.core.config
    name = options.served_model_name or config.options.model
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ringattn"}
    card["max_model_len"] = config.max_model_len
    tokenizers = ThreadPoolExecutor(4)  # bounds the memory that large texts take at once

    app = FastAPI(
        title="ringattn", redoc_url=None, responses={code: {"model": ErrorBody} for code in ("4XX", "5XX")}
    )
    app.add_middleware(GuardMiddleware, options=options)
    for kind in (InputError, RequestError, RingError, QueueFullError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)

    def check_model(wanted: str | None) -> None:
        if wanted not in (None, name):
            raise NotFoundError(f"The model {wanted!r:.100} is not served here, only {name!r}.")

    async def aside(work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(tokenizers, work, *arguments)

    async def answer(make_choices: Any, body: ChatBody | CompletionBody, connection: Connection) -> Response:
        check_model(body.model)
        engine.check_room()
        choices = await aside(make_choices, core, body, store.prefix(body.document))
        return await Answer(choices, body, name, options.heartbeat_seconds).respond(engine, connection)

    @app.post("/v1/completions", responses=_MAY_STREAM)
    async def complete(body: CompletionBody, connection: Connection) -> Response:
        return await answer(intake.text_choices, body, connection)

    @app.post("/v1/chat/completions", responses=_MAY_STREAM)
    async def chat(body: ChatBody, connection: Connection) -> Response:
        return await answer(intake.chat_choices, body, connection)

    @app.post("/v1/documents", status_code=202)
    async def add_document(body: DocumentBody) -> DocumentObject:
        """Starts to prefill a document, and pins its KV until it is deleted."""
        check_model(body.model)
        engine.check_room()
        entry, request = store.create(
            await aside(DocumentPrefix.of, processor, body.text, body.system, body.raw)
        )
        engine.check_room()  # again, so that no entry is added for a request that `submit` would refuse
        store.add(entry)
        engine.submit([request], partial(store.record, entry.id))
        return _describe(entry)

    @app.get("/v1/documents")
    async def list_documents() -> Json:
        return {"object": "list", "data": [_describe(entry) for entry in store.entries()]}

    @app.get("/v1/documents/{document}")
    async def get_document(document: str) -> DocumentObject:
        return _describe(store.entry(document))

    @app.delete("/v1/documents/{document}")
    async def delete_document(document: str) -> Json:
        store.entry(document)  # an unknown one need not wait for a step
        await engine.call(lambda: store.delete(document))
        engine.post_when_idle(store.load_those_without_room)
        return {"id": document, "object": "document", "deleted": True}

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str) -> Json:
        check_model(model)
        return card

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        check_model(body.model)
        tokens = await aside(intake.tokenize, processor, body)
        counted = {"count": len(tokens), "max_model_len": config.max_model_len, "tokens": tokens}
        return Response(json.dumps(counted), media_type="application/json")

    @app.get("/health")
    async def health() -> Json:
        if engine.failure:
            raise engine.failure
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _describe(entry: Entry) -> DocumentObject:
    return DocumentObject(
        id=entry.id,
        created=entry.document.created,
        status=entry.status,
        tokens=entry.document.tokens,
        prefilled_tokens=entry.prefilled_tokens,
        error=entry.error,
    )


async def _refuse(connection: Connection, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(400, *explain(list(error.errors())))
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    return error_response(status_of(error), str(error))
