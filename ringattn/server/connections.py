"""uvicorn keeps a connection for ever that never finishes its headers, or never reads its last reply."""

from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from ringattn.server import middleware


class ImpatientProtocol(H11Protocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._look_again()

    def connection_lost(self, error: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(error)

    def _look_again(self) -> None:
        self._next_look = self.loop.call_later(
            middleware.PATIENCE_SECONDS, self._look, self.cycle, self._is_idle()
        )

    def _look(self, earlier_cycle: object, was_idle: bool) -> None:
        if was_idle and self.cycle is earlier_cycle:
            self.transport.abort()
        else:
            self._look_again()

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.transport.is_closing()
