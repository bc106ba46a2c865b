"""Sends the response to a completion request, whole or as a stream."""

import asyncio
import json
import logging
import secrets
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from drafthead.inference.outputs import StepOutput
from drafthead.serving.metrics import Metrics
from drafthead.serving.protocol import ApiError, Body, ChatBody, Json
from drafthead.serving.requests import ParsedRequest
from drafthead.serving.worker import Worker
from drafthead.utils.errors import DraftheadError

T = TypeVar("T")


def api_error(error: Exception) -> ApiError:
    """Returns an error in OpenAI's shape.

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


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status)


def _event(data: Json) -> str:
    """Returns a server-sent event in ASCII, since some clients split at Unicode's line ends."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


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
        body: Body,
        parsed: ParsedRequest,
        model: str,
        worker: Worker,
        metrics: Metrics,
        arrived: float,
        release: Callable[[int], None],
    ) -> None:
        """Prepares the response. `release` gives a number of places back to the queue."""
        super().__init__()
        self._body = body
        self._parsed = parsed
        self._worker = worker
        self._metrics = metrics
        self._arrived: float | None = arrived  # until the first token
        self._release = release
        self._num_in_flight = len(parsed.choices)
        self._outcome = "aborted"
        self._outputs: asyncio.Queue[StepOutput | Exception] = asyncio.Queue()
        if isinstance(body, ChatBody):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            prefix = "cmpl"
            kind = "text_completion"
        id = f"{prefix}-{secrets.token_hex(12)}"
        self._header = {"id": id, "object": kind, "created": int(time.time()), "model": model}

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

    def _put(self, output: StepOutput | Exception) -> None:
        """Queues an output. A choice leaves its place when it ends, however slowly it is read."""
        self._outputs.put_nowait(output)
        if self._num_in_flight and isinstance(output, StepOutput) and output.is_last:
            self._num_in_flight -= 1
            self._release(1)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache"}
            await StreamingResponse(
                self._events(), 200, headers, "text/event-stream"
            ).stream_response(send)
            return
        try:
            response = JSONResponse(await self._whole())
        except Exception as error:
            self._outcome = "failed"
            response = error_response(api_error(error))
        await response(scope, receive, send)

    async def _chunks(self) -> AsyncIterator[Json]:
        """Yields the chunks of all the choices, as they come."""
        num_unfinished = len(self._parsed.choices)
        while num_unfinished:
            output = await self._outputs.get()
            if isinstance(output, Exception):
                raise api_error(output)
            if self._arrived and output.tokens:
                self._metrics.first_token.observe(time.perf_counter() - self._arrived)
                self._arrived = None
            if output.completion:
                num_unfinished -= 1
            if chunk := self._parsed.choices[output.request_id].push(output):
                yield chunk
        self._outcome = "finished"

    async def _whole(self) -> Json:
        chunks: list[list[Json]] = [[] for _ in self._parsed.choices]
        async for chunk in self._chunks():
            chunks[chunk["index"]].append(chunk)
        choices = [
            choice.whole(own) for choice, own in zip(self._parsed.choices, chunks, strict=True)
        ]
        return self._header | {"choices": choices, "usage": self._usage()}

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield _event(self._header | {"choices": [chunk]})
            if self._body.stream_options.include_usage:
                yield _event(self._header | {"choices": [], "usage": self._usage()})
        except Exception as error:
            self._outcome = "failed"
            yield _event(api_error(error).body)
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        """Returns the usage, in which a prompt counts once, as its first choice found it."""
        choices = self._parsed.choices
        num_generated = sum(choice.num_tokens for choice in choices)
        return {
            "prompt_tokens": self._parsed.prompt_length,
            "completion_tokens": num_generated,
            "total_tokens": self._parsed.prompt_length + num_generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.num_cached for choice in choices[:: self._body.n])
            },
        }
