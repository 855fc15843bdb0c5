"""What is refused before a request reaches a route, and the form of every error."""

import ipaddress
import json
import secrets
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ringattn.config.options import parse_size
from ringattn.config.server import ServeOptions
from ringattn.errors import InputError, NotFoundError, RequestError
from ringattn.server.async_engine import QueueFullError

_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "rate_limit_exceeded"}


def status_of(error: Exception) -> int:
    statuses = ((NotFoundError, 404), (InputError, 400), (QueueFullError, 429), (RequestError, 500))
    return next((status for kind, status in statuses if isinstance(error, kind)), 503)


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": _CODES.get(status)}}


def error_response(status: int, message: str, param: str | None = None) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps(error_body(status, message, param)), status, headers, "application/json")


class GuardMiddleware:
    def __init__(self, app: ASGIApp, options: ServeOptions) -> None:
        self._app, self._options, self._most_bytes = app, options, parse_size(options.max_body_size)
        self._too_large = f"The body is larger than max_body_size, {options.max_body_size}."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["type"] == "http"
            and scope["path"] != "/health"
            and (refusal := self._refusal(Headers(scope=scope)))
        ):
            await refusal(scope, receive, send)
            return
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._most_bytes:
                raise HTTPException(413, self._too_large)
            return message

        await self._app(scope, counted, send)

    def _refusal(self, headers: Headers) -> Response | None:
        if key := self._options.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                given.encode("latin-1"), key.strip().encode()
            ):
                return error_response(401, "Send the service's key as `Authorization: Bearer KEY`.")
        elif not self._options.allow_unauthenticated and not self._is_local(headers.get("host", "localhost")):
            # A web page can point its own name at this address, and would then read the documents.
            return error_response(
                403, "Without --api-key or --allow-unauthenticated, the Host must be localhost."
            )
        if int(headers.get("content-length", 0)) > self._most_bytes:
            return error_response(413, self._too_large)
        return None

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._options.host) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
