"""Defines the HTTP routes, with the limits on bodies and on the queue."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from drafthead.inference.core.engine_core import EngineCore
from drafthead.serving.access import Access
from drafthead.serving.connections import TimedProtocol
from drafthead.serving.learning.loop import Learning
from drafthead.serving.metrics import Metrics
from drafthead.serving.protocol import (
    MAX_BODY_BYTES,
    MAX_CHOICES,
    MAX_QUEUE,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
)
from drafthead.serving.requests import ParsedRequest, parse_chat, parse_completion
from drafthead.serving.responses import (
    CompletionResponse,
    api_error,
    error_response,
    while_connected,
)
from drafthead.serving.worker import Worker

B = TypeVar("B", bound=Body)
_UPLOAD_SECONDS = 30
_SCHEMA_THREADS = 2


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} seconds.") from None
    return bytes(data)


class _Routes:
    def __init__(
        self, core: EngineCore, access: Access, max_tokens: int, learning: Learning | None
    ) -> None:
        self._core = core
        self._access = access
        self._max_tokens = max_tokens
        self._model = core.target.name
        self._description = {
            "id": self._model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "drafthead",
        }
        self._metrics = Metrics()
        self._worker = Worker(core, self._metrics.observe, learning)
        if learning:
            self._metrics.registry.register(learning.metrics.registry)
        # Choices that run or wait, by API key: each has a queue of its own.
        self._num_in_flight: Counter[int] = Counter()
        self._metrics.in_flight.set_function(self._num_in_flight.total)
        # Schemas are slow to compile, so other requests never wait for the same threads.
        self._schema_threads = ThreadPoolExecutor(_SCHEMA_THREADS)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        with self._worker, self._schema_threads:
            yield

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ApiError(
                404, f"this server has only the model {self._model}.", "model", "model_not_found"
            )

    def _admit(self, body: Body, key: int) -> None:
        self._check_model(body.model)
        if body.num_choices > MAX_CHOICES:
            raise ApiError(
                400, f"a request may have at most {MAX_CHOICES} choices: n for each prompt.", "n"
            )
        if self._num_in_flight[key] + body.num_choices > MAX_QUEUE:
            raise ApiError(
                429,
                f"the queue holds at most {MAX_QUEUE} choices. Try again later.",
                code="queue_full",
            )
        self._num_in_flight[key] += body.num_choices

    def _release(self, key: int, num_choices: int) -> None:
        self._num_in_flight[key] -= num_choices

    async def _complete(
        self,
        request: Request,
        kind: type[B],
        parse: Callable[[EngineCore, B, int, str], ParsedRequest],
    ) -> Response:
        arrived = time.perf_counter()
        key = num_admitted = 0
        try:
            key = self._access.check_key(request)
            body = kind.parse(await _read_body(request))
            self._admit(body, key)
            num_admitted = body.num_choices
            # Tokenizing, and compiling a grammar, hold up neither the engine nor other streams.
            parsing = asyncio.get_running_loop().run_in_executor(
                self._schema_threads if body.has_schema else None,
                partial(parse, self._core, body, self._max_tokens, body.cache_scope(key)),
            )
            if parsed := await while_connected(request.receive, parsing):
                release = partial(self._release, key)
                return CompletionResponse(
                    body, parsed, self._model, self._worker, self._metrics, arrived, release
                )
            response = Response()
            outcome = "aborted"
        except Exception as error:
            response = error_response(api_error(error))
            outcome = "refused" if response.status_code < 500 else "failed"
        self._release(key, num_admitted)
        self._metrics.requests.labels(outcome).inc()
        return response

    async def chat_completions(self, request: Request) -> Response:
        return await self._complete(request, ChatBody, parse_chat)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, CompletionBody, parse_completion)

    async def models(self, request: Request) -> Response:
        self._access.check_key(request)
        return JSONResponse({"object": "list", "data": [self._description]})

    async def model(self, request: Request, name: str) -> Response:
        self._access.check_key(request)
        self._check_model(name)
        return JSONResponse(self._description)

    async def health(self) -> Response:
        if not self._worker.is_alive:
            raise ApiError(503, "the engine has stopped.")
        if problem := self._worker.health.problem:
            raise ApiError(503, problem)
        return JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._access.check_key(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.url.path[:100]}"
        )
    return error_response(api_error(error))


def make_server(
    core: EngineCore, access: Access, max_tokens: int, learning: Learning | None = None
) -> uvicorn.Server:
    """Returns a server that finishes the requests in flight when it is told to exit.

    `max_tokens` is for requests that set no limit.
    """
    routes = _Routes(core, access, max_tokens, learning)
    app = FastAPI(
        lifespan=routes.lifespan, dependencies=[Depends(access.check_site)], openapi_url=None
    )
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/v1/completions")(routes.completions)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for kind in ApiError, HTTPException:
        app.add_exception_handler(kind, _refuse)
    config = uvicorn.Config(
        app, lifespan="on", http=TimedProtocol, ws="none", log_config=None, access_log=False
    )
    return uvicorn.Server(config)
