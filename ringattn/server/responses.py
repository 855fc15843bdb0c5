"""Waits for a call's choices, and sends them whole or as a stream."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.requests import Request as Connection
from starlette.responses import Response, StreamingResponse

from ringattn.engine.outputs import Delta
from ringattn.errors import RingattnError
from ringattn.server.async_engine import AsyncEngine
from ringattn.server.choices import Json
from ringattn.server.encoded import Bytes, in_blocks, json_parts
from ringattn.server.errors import ApiError
from ringattn.server.intake import Call

_DELTAS_AT_ONCE = 256  # of a whole reply, which need not wake the server's thread for each


class Answer:
    def __init__(self, call: Call, model: str, heartbeat_seconds: float, connection: Connection) -> None:
        self._choices, self._stream, self._heartbeat_seconds = call.choices, call.stream, heartbeat_seconds
        self._pin = call.pin
        self._connection, self._account = connection, connection.scope["account"]
        self._by_request = {choice.request: choice for choice in call.choices}
        self._firsts = [choice for choice in call.choices if choice.request.choice == 0]  # one a prompt
        self._deltas: deque[Delta] = deque()  # from the engine's thread
        self._arrived, self._collected = asyncio.Event(), asyncio.Event()
        kind = call.choices[0]
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object if call.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, engine: AsyncEngine) -> Response:
        loop, requests = asyncio.get_running_loop(), list(self._by_request)

        def listen(delta: Delta) -> None:
            self._deltas.append(delta)
            urgent = delta.finish_reason or delta.prompt_scores or (self._stream and delta.token_ids)
            if urgent or len(self._deltas) == _DELTAS_AT_ONCE:
                with suppress(RuntimeError):  # the server has stopped
                    loop.call_soon_threadsafe(self._arrived.set)

        def accept() -> None:
            if self._pin:  # right before the requests, so that no other call moves it in between
                engine.post(self._pin)

        self._count_memory()
        settled = asyncio.wrap_future(engine.submit(requests, listen, accept))
        collector = asyncio.create_task(self._collect())
        watcher = asyncio.create_task(until_gone(self._connection))
        watcher.add_done_callback(lambda _: engine.abort(requests))
        for task in (collector, watcher):
            self._connection.scope["cleanup"].callback(task.cancel)

        if self._stream:
            # So that a refusal gets its status. Behind a very long step, it becomes an event instead.
            await asyncio.wait([settled], timeout=self._heartbeat_seconds)
            if collector.done() and (error := collector.result()):
                raise error
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(collector), headers=headers, media_type="text/event-stream")
        if error := await collector:
            raise error
        if watcher.done():  # the client has left, and its requests were cut short
            return Response()
        choices = [choice.news(streamed=False) for choice in self._choices]
        return json_response(json_parts(self._head | {"choices": choices, "usage": self._usage()}))

    async def _collect(self) -> RingattnError | None:
        """Gives the choices their deltas, however slowly the client reads. Returns the first error."""
        try:
            while not all(choice.finish_reason for choice in self._choices):
                await self._arrived.wait()
                self._arrived.clear()
                while self._deltas:
                    await self._take(self._deltas.popleft())
                self._count_memory()
                self._collected.set()
        except RingattnError as error:
            return error
        finally:
            self._collected.set()
        return None

    async def _take(self, delta: Delta) -> None:
        if delta.error:
            raise delta.error
        choice = self._by_request[delta.request]
        if choice.echo and delta.prompt_scores:
            await asyncio.to_thread(choice.echo.add, delta.prompt_scores)
            self._count_memory()
        choice.add(delta)

    def _count_memory(self) -> None:
        echoes = sum(choice.echo.size for choice in self._firsts if choice.echo)
        self._account.hold(echoes + sum(choice.size for choice in self._choices))

    async def _events(self, collector: asyncio.Task[RingattnError | None]) -> AsyncIterator[bytes]:
        beat_at, last_round = time.monotonic() + self._heartbeat_seconds, False
        while not last_round:
            last_round = collector.done()
            self._collected.clear()
            async for block in in_blocks(self._news()):
                yield block
            if not collector.done():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._collected.wait(), beat_at - time.monotonic())
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + self._heartbeat_seconds
                yield b": working\n\n"
        if error := collector.result():
            yield b"".join(_event(ApiError.of(error).body()))
        elif self._stream and self._stream.include_usage:
            yield b"".join(_event(self._head | {"choices": [], "usage": self._usage()}))
        yield b"data: [DONE]\n\n"

    def _news(self) -> list[Bytes]:
        """An event for each choice that has any."""
        assert self._stream
        usage: Json = {}
        if self._stream.include_usage:
            usage["usage"] = self._usage() if self._stream.continuous_usage_stats else None
        news = filter(None, (choice.news(streamed=True) for choice in self._choices))
        return [part for one in news for part in _event(self._head | {"choices": [one]} | usage)]

    def _usage(self) -> Json:
        firsts = self._firsts  # a prompt counts once
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        generated = sum(choice.stats.generated_tokens for choice in self._choices)
        details: Json = {"cached_tokens": sum(choice.stats.cached_tokens for choice in firsts)}
        if visible := sum(choice.stats.blocks_visible for choice in firsts):
            details["blocks_kept"] = sum(choice.stats.blocks_kept for choice in firsts) / visible
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": details,
        }


async def until_gone(connection: Connection) -> None:
    while (await connection.receive())["type"] != "http.disconnect":
        pass


def json_response(parts: list[Bytes]) -> Response:
    headers = {"Content-Length": str(sum(map(len, parts)))}
    return StreamingResponse(in_blocks(parts), headers=headers, media_type="application/json")


def _event(data: Json) -> list[Bytes]:
    return [b"data: ", *json_parts(data), b"\n\n"]
