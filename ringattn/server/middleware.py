"""What is refused before a request reaches a route, and what bounds a client's hold on the service."""

import asyncio
import ipaddress
import secrets
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ringattn.config.options import parse_size
from ringattn.config.server import ServeOptions
from ringattn.server.errors import ApiError
from ringattn.server.memory import Account, MemoryBudget

_CLIENT_MEMORY = 2**29
_PIECE_BYTES = 64  # what keeping a piece of a body takes, however short it is
PATIENCE_SECONDS = 60  # with a client that sends none of its body, or reads none of its reply


class GuardMiddleware:
    """Gives each call an `account` in its scope, and a `cleanup` stack that closes however the call ends."""

    def __init__(self, app: ASGIApp, options: ServeOptions) -> None:
        self._app, self._options, self._most_bytes = app, options, parse_size(options.max_body_size)
        self._budget = MemoryBudget(max(_CLIENT_MEMORY, 2 * self._most_bytes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            await self._app(scope, receive, send)
        elif refusal := self._refusal(Headers(scope=scope)):
            await refusal.response()(scope, receive, send)
        else:
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        account, received, pieces, more_body = Account(self._budget), 0, 0, True

        async def receive_counted() -> Message:
            nonlocal received, pieces, more_body
            if not more_body:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), PATIENCE_SECONDS)
            except TimeoutError:
                raise ApiError(408, f"No more of the body has come for {PATIENCE_SECONDS} s.") from None
            received, more_body = received + len(message.get("body", b"")), message.get("more_body", False)
            if received > self._most_bytes:
                raise self._too_large()
            pieces += 1
            account.hold(received + pieces * _PIECE_BYTES)
            return message

        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        with ExitStack() as cleanup, suppress(ClientDisconnect):
            cleanup.callback(account.hold, 0)
            await self._app({**scope, "account": account, "cleanup": cleanup}, receive_counted, send_in_time)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if key := self._options.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                given.encode("latin-1"), key.strip().encode()
            ):
                return ApiError(401, "Send the service's key as `Authorization: Bearer KEY`.")
        elif not self._options.allow_unauthenticated and not self._is_local(headers.get("host", "localhost")):
            # A web page can point its own name at this address, and would then read the documents.
            return ApiError(403, "This service has no key, so it answers only to the host name localhost.")
        return self._too_large() if int(headers.get("content-length", 0)) > self._most_bytes else None

    def _too_large(self) -> ApiError:
        return ApiError(413, f"The body is larger than this service's limit, {self._options.max_body_size}.")

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._options.host) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
