"""Sends the response to a completion request, whole or as a stream."""

import asyncio
import logging
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from drafthead.inference.outputs import StepOutput
from drafthead.serving.metrics import Metrics
from drafthead.serving.protocol import ApiError, ChatBody, Json
from drafthead.serving.replies import Reply
from drafthead.serving.worker import Worker
from drafthead.utils.errors import DraftheadError

T = TypeVar("T")
REQUEST_LOG = logging.getLogger("drafthead.requests")


def log_request(scope: Scope, outcome: str | ApiError) -> None:
    """Logs a line without anything that the client wrote, apart from the route."""
    if isinstance(outcome, ApiError):
        field = (
            f" in {outcome.param}" if outcome.param in {*ChatBody.model_fields, "prompt"} else ""
        )
        outcome = f"{outcome.status} {outcome.code}{field}"
    REQUEST_LOG.info("%s %s: %s", scope["method"], ascii(scope["path"][:100])[1:-1], outcome)


def api_error(error: Exception) -> ApiError:
    """Returns the error that a client is to see.

    An unforeseen one is logged without its message, which might quote a prompt.
    """
    if isinstance(error, ApiError):
        return error
    if isinstance(error, DraftheadError):
        return ApiError(400, str(error))
    name = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("drafthead").error("a request failed with %s:\n%s", name, frames.rstrip())
    return ApiError(500, f"the server failed with {name}. Its log says where.")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(receive: Receive, work: Awaitable[T]) -> T | None:
    """Returns the result of the work, or cancels it and returns None once the client has gone."""
    task = asyncio.ensure_future(work)
    gone = asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        gone.cancel()


class CompletionResponse(Response):
    """Runs a request's choices while it is being sent, so that a closed connection aborts them."""

    def __init__(
        self,
        reply: Reply,
        worker: Worker,
        metrics: Metrics,
        arrived: float,
        release: Callable[[int], None],
    ) -> None:
        """Prepares the response. `release` gives a number of places back to the queue."""
        super().__init__()
        self._reply = reply
        self._parsed = reply.parsed
        self._worker = worker
        self._metrics = metrics
        self._arrived = arrived
        self._has_begun = False
        self._release = release
        self._num_in_flight = len(reply.parsed.choices)
        self._outcome = "aborted"
        self._error: ApiError | None = None
        self._outputs: asyncio.Queue[StepOutput | Exception] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        abort = self._worker.add(
            self._parsed.requests, lambda output: loop.call_soon_threadsafe(self._put, output)
        )
        try:
            await while_connected(receive, self._respond(scope, receive, send))
        finally:
            abort()
            self._release(self._num_in_flight)
            self._num_in_flight = 0
            self._metrics.requests.labels(self._outcome).inc()
            log_request(scope, self._error or self._summary())

    def _summary(self) -> str:
        parsed = self._parsed
        return (
            f"{self._outcome} in {time.perf_counter() - self._arrived:.2f} s, with "
            f"{parsed.prompt_length} tokens of prompt ({parsed.num_cached} cached) and "
            f"{parsed.num_generated} of answer"
        )

    def _failure(self, error: Exception) -> ApiError:
        self._outcome = "failed"
        self._error = api_error(error)
        return self._error

    def _put(self, output: StepOutput | Exception) -> None:
        """Queues an output. A choice leaves its place when it ends, however slowly it is read."""
        self._outputs.put_nowait(output)
        if self._num_in_flight and isinstance(output, StepOutput) and output.is_last:
            self._num_in_flight -= 1
            self._release(1)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.body.stream:
            headers = {"Cache-Control": "no-cache"}
            await StreamingResponse(
                self._events(), 200, headers, "text/event-stream"
            ).stream_response(send)
            return
        try:
            async for chunk in self._chunks():
                self._reply.add(chunk)
            response = JSONResponse(self._reply.whole())
        except Exception as error:
            failure = self._failure(error)
            response = JSONResponse(self._reply.error(failure), failure.status)
        await response(scope, receive, send)

    async def _chunks(self) -> AsyncIterator[Json]:
        """Yields the chunks of all the choices, as they come."""
        num_unfinished = len(self._parsed.choices)
        while num_unfinished:
            output = await self._outputs.get()
            if isinstance(output, Exception):
                raise api_error(output)
            if output.tokens and not self._has_begun:
                self._metrics.first_token.observe(time.perf_counter() - self._arrived)
                self._has_begun = True
            if output.completion:
                num_unfinished -= 1
            if chunk := self._parsed.choices[output.request_id].push(output):
                yield chunk
        self._outcome = "finished"

    async def _events(self) -> AsyncIterator[str]:
        reply = self._reply
        try:
            for event in reply.start():
                yield reply.event(event)
            async for chunk in self._chunks():
                yield "".join(map(reply.event, reply.add(chunk)))
            last = reply.end()
        except Exception as error:
            last = reply.fail(self._failure(error))
        yield "".join(map(reply.event, last)) + reply.END_OF_STREAM
