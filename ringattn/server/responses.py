"""Waits for a call's choices, and sends them whole or as a stream."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from starlette.requests import Request as Connection
from starlette.responses import Response, StreamingResponse

from ringattn.errors import InputError, RingError
from ringattn.server.async_engine import AsyncEngine
from ringattn.server.choices import Choice, Json
from ringattn.server.middleware import error_body, status_of
from ringattn.server.protocol import Generation


class Answer:
    def __init__(
        self, choices: Sequence[Choice], body: Generation, model: str, heartbeat_seconds: float
    ) -> None:
        self._choices, self._body, self._heartbeat_seconds = choices, body, heartbeat_seconds
        self._changed = asyncio.Event()
        kind = choices[0]
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, worker: AsyncEngine, connection: Connection) -> Response:
        loop, requests = asyncio.get_running_loop(), [choice.request for choice in self._choices]

        def wake() -> None:
            if self._body.stream or any(request.finish_reason for request in requests):
                with suppress(RuntimeError):  # the server has stopped
                    loop.call_soon_threadsafe(self._changed.set)

        for request in requests:
            request.notify = wake
        worker.submit(requests)
        self._watcher = asyncio.create_task(self._cancel_at_end(connection))
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
        while not all(request.finish_reason for request in requests) and not any(r.error for r in requests):
            await self._changed.wait()
            self._changed.clear()
        return Response(await asyncio.to_thread(self._whole), media_type="application/json")

    async def _cancel_at_end(self, connection: Connection) -> None:
        """The server reports a disconnect when the client leaves, and also when the response is complete."""
        try:
            while (await connection.receive())["type"] != "http.disconnect":
                pass
        finally:
            for choice in self._choices:
                choice.request.cancel()

    def _whole(self) -> str:
        choices = [choice.news(streamed=False) for choice in self._choices]
        return json.dumps(self._head | {"choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        counted = self._body.stream_options.include_usage
        beat_at = time.monotonic() + self._heartbeat_seconds
        try:
            while not all(choice.done for choice in self._choices):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), beat_at - time.monotonic())
                if time.monotonic() >= beat_at:  # by the clock, since prefill changes without news
                    beat_at = time.monotonic() + self._heartbeat_seconds
                    yield ": working\n\n"
                self._changed.clear()
                for choice in self._choices:
                    # An echoed prompt's scores can take long to spell.
                    slow = choice.request.score_from is not None
                    if news := await asyncio.to_thread(choice.news, True) if slow else choice.news(True):
                        yield _event(self._head | {"choices": [news]} | ({"usage": None} if counted else {}))
            if counted:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except (InputError, RingError) as error:
            yield _event(error_body(status_of(error), str(error)))
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        firsts = [choice.request for choice in self._choices[:: self._body.n]]
        prompt = sum(len(request.prompt) for request in firsts)
        generated = sum(len(choice.request.generated) for choice in self._choices)
        details: Json = {"cached_tokens": sum(request.cached_tokens for request in firsts)}
        if total := sum(request.block_counts[1] for request in firsts):
            details["blocks_kept"] = sum(request.block_counts[0] for request in firsts) / total
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": details,
        }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
