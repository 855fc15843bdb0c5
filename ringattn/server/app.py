"""The routes."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import FastAPI
from fastapi import Request as Connection
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response

from ringattn.config.server import ServeOptions
from ringattn.documents.store import DocumentStore, Entry
from ringattn.errors import RingattnError
from ringattn.server.async_engine import AsyncEngine
from ringattn.server.choices import Json
from ringattn.server.encoded import json_parts
from ringattn.server.errors import ApiError
from ringattn.server.intake import Call, Intake
from ringattn.server.middleware import GuardMiddleware
from ringattn.server.parsing import NOT_JSON, parse
from ringattn.server.protocol import (
    ChatBody,
    CompletionBody,
    DocumentBody,
    DocumentObject,
    ErrorBody,
    TokenizeBody,
)
from ringattn.server.responses import Answer, json_response, until_gone

_MAY_STREAM: Any = {200: {"content": {"text/event-stream": {}}}}
_SCHEMAS = "#/components/schemas/{model}"
# Threads for bodies of up to so many bytes. Few large ones take memory at once, and small ones pass them.
_SMALL, _MEDIUM = 2**18, 2**22
_THREADS = {_SMALL: 4, _MEDIUM: 2, math.inf: 1}


def build_app(engine: AsyncEngine, store: DocumentStore, options: ServeOptions) -> FastAPI:
    config, intake = engine.core.config, Intake(engine.core, store)
    name = options.served_model_name or config.options.model
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ringattn"}
    card["max_model_len"] = config.max_model_len
    pools = {size: ThreadPoolExecutor(threads) for size, threads in _THREADS.items()}

    app = FastAPI(
        title="ringattn", redoc_url=None, responses={code: {"model": ErrorBody} for code in ("4XX", "5XX")}
    )
    app.add_middleware(GuardMiddleware, options=options)
    for kind in (RingattnError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    def check_model(wanted: str | None) -> None:
        if wanted not in (None, name):
            message = f"The model {wanted!r:.100} is not served here, only {name!r}."
            raise ApiError(404, message, "model_not_found", "model")

    async def take_in[B: (CompletionBody, ChatBody, DocumentBody, TokenizeBody), T](
        connection: Connection, kind: type[B], work: Callable[[B], T]
    ) -> T:
        """FastAPI would parse the body on the server's thread, and keep it until the reply has been sent."""
        # Joined only when its turn comes: the heap would keep the pieces' memory beside each waiting body.
        pieces = [piece async for piece in connection.stream()]
        # A web page can post other types here without asking.
        if connection.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(400, NOT_JSON, "invalid_json")

        def prepare(is_quick: bool) -> T | None:
            body = parse(b"".join(pieces), kind, intake.most_tokens)
            check_model(body.model)
            if kind is not TokenizeBody:
                engine.check_room()  # before the work, if it is plain already
            return None if is_quick and intake.reads_whole_document(body) else work(body)

        length = sum(map(len, pieces))
        pool = next(pool for size, pool in pools.items() if length <= size)
        while (result := await _unless_gone(connection, pool.submit(prepare, pool is pools[_SMALL]))) is None:
            pool = pools[_MEDIUM]
        return result

    async def answer(call: Call, connection: Connection) -> Response:
        return await Answer(call, name, options.heartbeat_seconds, connection).respond(engine)

    @app.post("/v1/completions", responses=_MAY_STREAM, openapi_extra=_takes(CompletionBody))
    async def complete(connection: Connection) -> Response:
        return await answer(await take_in(connection, CompletionBody, intake.complete), connection)

    @app.post("/v1/chat/completions", responses=_MAY_STREAM, openapi_extra=_takes(ChatBody))
    async def chat(connection: Connection) -> Response:
        return await answer(await take_in(connection, ChatBody, intake.chat), connection)

    @app.post("/v1/documents", status_code=202, openapi_extra=_takes(DocumentBody))
    async def add_document(connection: Connection) -> DocumentObject:
        """Starts to prefill a document, and pins its KV until it is deleted."""
        entry, request = await take_in(connection, DocumentBody, intake.document)
        engine.submit([request], partial(store.record, entry.id), accept=partial(store.add, entry))
        return _describe(entry)

    @app.get("/v1/documents")
    def list_documents() -> Response:
        listed = [_describe(entry).model_dump() for entry in store.entries()]
        return json_response(json_parts({"object": "list", "data": listed}))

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

    @app.post("/tokenize", openapi_extra=_takes(TokenizeBody))
    async def tokenize(connection: Connection) -> Response:
        parts = await take_in(connection, TokenizeBody, intake.tokenize)
        connection.scope["account"].hold(sum(map(len, parts)))
        return json_response(parts)

    @app.get("/health")
    async def health() -> Json:
        engine.check_health()
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    bodies: Any = [(kind, "validation") for kind in (CompletionBody, ChatBody, DocumentBody, TokenizeBody)]
    app.openapi()["components"]["schemas"] |= models_json_schema(bodies, ref_template=_SCHEMAS)[1]["$defs"]
    return app


async def _unless_gone[T](connection: Connection, job: Future[T]) -> T:
    """If the client leaves first, a job that has not begun never runs."""
    result, gone = asyncio.wrap_future(job), asyncio.create_task(until_gone(connection))
    either: list[asyncio.Future[Any]] = [result, gone]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        gone.cancel()


def _takes(kind: type[BaseModel]) -> Json:
    schema = {"$ref": _SCHEMAS.format(model=kind.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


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
    response = ApiError.of(error).response()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response
