"""Ends connections whose clients stop sending headers or reading answers, which uvicorn does not."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADER_SECONDS = 10
_SEND_SECONDS = 30  # without progress
_SEND_SECONDS_AT_EXIT = 3
_TICK_SECONDS = 1.0


class TimedProtocol(H11Protocol):
    """Looks at its connection once a second, and drops it if the client has stalled."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._send_limit = _SEND_SECONDS
        self._num_unsent = 0  # bytes, at the last look
        self._seconds_unread = 0
        self._seconds_idle = 0
        self._timer = self.loop.call_later(_TICK_SECONDS, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._seconds_idle = 0
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._seconds_unread = 0
        super().resume_writing()

    def shutdown(self) -> None:
        self._send_limit = _SEND_SECONDS_AT_EXIT
        super().shutdown()

    def _tick(self) -> None:
        num_unsent = self.transport.get_write_buffer_size()
        is_unread = num_unsent > 0 and num_unsent >= self._num_unsent
        is_idle = not num_unsent and (self.cycle is None or self.cycle.response_complete)
        self._num_unsent = num_unsent
        self._seconds_unread = self._seconds_unread + 1 if is_unread else 0
        self._seconds_idle = self._seconds_idle + 1 if is_idle else 0
        if self._seconds_unread > self._send_limit or self._seconds_idle > _HEADER_SECONDS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(_TICK_SECONDS, self._tick)
