"""Waits for a call's choices, and sends them whole or as a stream."""

import asyncio
import json
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from starlette.requests import Request as Connection
from starlette.responses import Response, StreamingResponse

from ringattn.engine.outputs import Delta
from ringattn.errors import InputError, RequestError, RingError
from ringattn.server.async_engine import AsyncEngine
from ringattn.server.choices import Choice, Json
from ringattn.server.middleware import error_body, status_of
from ringattn.server.protocol import Generation


class Answer:
    def __init__(
        self, choices: Sequence[Choice], body: Generation, model: str, heartbeat_seconds: float
    ) -> None:
        self._choices, self._body, self._heartbeat_seconds = choices, body, heartbeat_seconds
        self._by_request = {choice.request: choice for choice in choices}
        self._deltas: deque[Delta] = deque()  # from the engine's thread
        self._changed = asyncio.Event()
        kind = choices[0]
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, engine: AsyncEngine, connection: Connection) -> Response:
        loop = asyncio.get_running_loop()

        def listen(delta: Delta) -> None:
            self._deltas.append(delta)
            if delta.finish_reason or (self._body.stream and delta.token_ids):
                with suppress(RuntimeError):  # the server has stopped
                    loop.call_soon_threadsafe(self._changed.set)

        added = asyncio.wrap_future(engine.submit(list(self._by_request), listen))
        added.add_done_callback(asyncio.Future.exception)  # the deltas tell of any failure
        self._watcher = asyncio.create_task(self._abort_at_end(engine, connection))
        if self._body.stream:
            # So that a refusal gets its status. Behind a very long step, it becomes an event instead.
            await asyncio.wait([added], timeout=self._heartbeat_seconds)
            self._receive()
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
        while not self._finished:
            await self._changed.wait()
            self._changed.clear()
            self._receive()
        if self._watcher.done():  # the client has left, and its requests were cut short
            return Response()
        return Response(await asyncio.to_thread(self._whole), media_type="application/json")

    @property
    def _finished(self) -> bool:
        return all(choice.finished for choice in self._choices)

    def _receive(self) -> None:
        """Raises the error of any request."""
        for _ in range(len(self._deltas)):
            delta = self._deltas.popleft()
            self._by_request[delta.request].add(delta)

    async def _abort_at_end(self, engine: AsyncEngine, connection: Connection) -> None:
        """The server reports a disconnect when the client leaves, and also when the response is complete."""
        try:
            while (await connection.receive())["type"] != "http.disconnect":
                pass
        finally:
            engine.abort(list(self._by_request))

    def _whole(self) -> str:
        choices = [choice.news(streamed=False) for choice in self._choices]
        return json.dumps(self._head | {"choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        counted = self._body.stream_options.include_usage
        beat_at = time.monotonic() + self._heartbeat_seconds
        try:
            while True:
                for choice in self._choices:
                    # An echoed prompt's scores can take long to spell.
                    slow = choice.request.score_from is not None
                    if news := await asyncio.to_thread(choice.news, True) if slow else choice.news(True):
                        yield _event(self._head | {"choices": [news]} | ({"usage": None} if counted else {}))
                if self._finished:
                    break
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), beat_at - time.monotonic())
                if time.monotonic() >= beat_at:
                    beat_at = time.monotonic() + self._heartbeat_seconds
                    yield ": working\n\n"
                self._changed.clear()
                self._receive()
            if counted:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except (InputError, RequestError, RingError) as error:
            yield _event(error_body(status_of(error), str(error)))
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        firsts = self._choices[:: self._body.n]  # a prompt counts once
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


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
