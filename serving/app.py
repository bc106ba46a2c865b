"""The HTTP routes: the key, the limits on bodies and on the queue, and the server around them."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from drafthead.inference.core.engine_core import EngineCore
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
from drafthead.serving.responses import CompletionResponse, api_error, error_response
from drafthead.serving.worker import Worker

B = TypeVar("B", bound=Body)
_UPLOAD_SECONDS = 30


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
        self, core: EngineCore, api_key: str | None, max_tokens: int, learning: Learning | None
    ) -> None:
        self._core = core
        self._api_key = api_key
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
        self.num_in_flight = 0  # choices
        self._metrics.queue.set_function(lambda: self.num_in_flight)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        with self._worker:
            yield

    def _check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        # Headers arrive as Latin-1, so this gives back the client's bytes.
        if (
            not hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
            or scheme.lower() != "bearer"
        ):
            raise ApiError(401, "the API key is missing or wrong.", code="invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ApiError(
                404, f"this server has only the model {self._model}.", "model", "model_not_found"
            )

    def _admit(self, body: Body) -> None:
        self._check_model(body.model)
        if body.num_choices > MAX_CHOICES:
            raise ApiError(
                400, f"a request may have at most {MAX_CHOICES} choices: n for each prompt.", "n"
            )
        if self.num_in_flight + body.num_choices > MAX_QUEUE:
            raise ApiError(
                429,
                f"the queue holds at most {MAX_QUEUE} choices. Try again later.",
                code="queue_full",
            )
        self.num_in_flight += body.num_choices

    def _end(self, num_choices: int, outcome: str) -> None:
        self.num_in_flight -= num_choices
        self._metrics.requests.labels(outcome).inc()

    async def _complete(
        self, request: Request, kind: type[B], parse: Callable[[EngineCore, B, int], ParsedRequest]
    ) -> Response:
        arrived = time.perf_counter()
        num_admitted = 0
        try:
            self._check_key(request)
            body = kind.parse(await _read_body(request))
            self._admit(body)
            num_admitted = body.num_choices
            # Tokenizing, and compiling a grammar, hold up neither the engine nor other streams.
            parsed = await asyncio.to_thread(parse, self._core, body, self._max_tokens)
        except Exception as error:
            refusal = api_error(error)
            self._end(num_admitted, "refused" if refusal.status < 500 else "failed")
            return error_response(refusal)
        return CompletionResponse(
            body,
            parsed,
            self._model,
            self._worker,
            self._metrics,
            arrived,
            partial(self._end, num_admitted),
        )

    async def chat_completions(self, request: Request) -> Response:
        return await self._complete(request, ChatBody, parse_chat)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, CompletionBody, parse_completion)

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse({"object": "list", "data": [self._description]})

    async def model(self, request: Request, name: str) -> Response:
        self._check_key(request)
        self._check_model(name)
        return JSONResponse(self._description)

    async def health(self) -> Response:
        if not self._worker.is_alive:
            raise ApiError(503, "the engine has stopped.")
        return JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._check_key(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.url.path[:100]}"
        )
    return error_response(api_error(error))


def make_server(
    core: EngineCore, api_key: str | None, max_tokens: int, learning: Learning | None = None
) -> uvicorn.Server:
    """`max_tokens` is for requests that set no limit.

    Told to exit, it finishes the requests in hand.
    """
    routes = _Routes(core, api_key, max_tokens, learning)
    app = FastAPI(lifespan=routes.lifespan, openapi_url=None)
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/v1/completions")(routes.completions)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for kind in ApiError, HTTPException:
        app.add_exception_handler(kind, _refuse)
    return uvicorn.Server(
        uvicorn.Config(app, lifespan="on", ws="none", log_config=None, access_log=False)
    )
