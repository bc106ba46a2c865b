"""Defines the HTTP routes, with the limits on bodies and on the queue."""

import asyncio
import re
import string
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from drafthead.serving.access import Access
from drafthead.serving.anthropic_messages import MessagesReply
from drafthead.serving.connections import TimedProtocol
from drafthead.serving.learning.loop import Learning
from drafthead.serving.metrics import Metrics
from drafthead.serving.openai_responses import ResponsesReply
from drafthead.serving.page import chat_page
from drafthead.serving.places import Places, Release
from drafthead.serving.protocol import (
    MAX_BODY_BYTES,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    Fields,
    Json,
    read_object,
)
from drafthead.serving.replies import Reply
from drafthead.serving.requests import ParsedRequest, parse_chat, parse_completion
from drafthead.serving.responses import (
    CompletionResponse,
    api_error,
    log_request,
    while_connected,
)
from drafthead.serving.served_model import ServedModel
from drafthead.serving.token_counts import (
    DetokenizeBody,
    count_tokens,
    detokenize,
    tokenize,
    tokenize_body,
)
from drafthead.serving.worker import Worker

B = TypeVar("B", bound=Body)
F = TypeVar("F", bound=Fields)
T = TypeVar("T")
_APIS: dict[str, type[Reply]] = {"/v1/responses": ResponsesReply, "/v1/messages": MessagesReply}
_UPLOAD_SECONDS = 30
_KEEP_ALIVE_SECONDS = 10  # longer than clients keep a connection, or one may close as it is reused
_SLOW_THREADS = 2
_BASE64 = f"{string.ascii_letters}{string.digits}+/-_".encode()


def _api(request: Request) -> type[Reply]:
    """Returns the API that a request's route belongs to."""
    return _APIS.get("/".join(request.scope["path"].split("/")[:3]), Reply)


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is larger than {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} seconds.") from None
    # Only an image's base64 may make a body larger than others, as JSON is slow to parse.
    if len(data) > MAX_BODY_BYTES and len(data.translate(None, _BASE64)) > MAX_BODY_BYTES // 2:
        raise ApiError(413, f"beside its images, a body may have only {MAX_BODY_BYTES:,} bytes.")
    return bytes(data)


class _Routes:
    def __init__(self, model: ServedModel, access: Access, learning: Learning | None) -> None:
        self._model = model
        self._access = access
        self._description = {
            "id": model.id,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "drafthead",
            "max_model_len": model.max_length,
        }
        self._metrics = Metrics()
        self._worker = Worker(model.core, self._metrics.observe, learning)
        if learning:
            self._metrics.registry.register(learning.metrics.registry)
        self._places = Places()
        self._metrics.in_flight.set_function(lambda: self._places.num_choices)
        # Schemas and images are slow to prepare, so other requests never wait for the same threads.
        self._slow_threads = ThreadPoolExecutor(_SLOW_THREADS)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        with self._worker, self._slow_threads:
            yield

    async def _prepare(
        self, request: Request, read: Callable[[Json], F], work: Callable[[F, int], T]
    ) -> tuple[F, Release, T] | None:
        """Returns a request's body, what frees its places in the queue, and the result of `work`.

        If the client goes, it returns None and holds no place.
        """
        key = self._access.check_key(request)
        data = await _read_body(request, self._model.max_body_bytes)
        body = read(_api(request).translate(read_object(data)))
        self._model.check_name(body.model)
        release = self._places.take(key, body.num_choices, len(data))
        result = None
        try:
            # Tokenizing, and compiling a grammar, hold up neither the engine nor other streams.
            threads = self._slow_threads if body.has_schema or body.has_images else None
            working = asyncio.get_running_loop().run_in_executor(threads, work, body, key)
            result = await while_connected(request.receive, working)
        finally:
            if result is None:
                release(body.num_choices)
        return None if result is None else (body, release, result)

    async def _complete(
        self, request: Request, kind: type[B], parse: Callable[[ServedModel, B, str], ParsedRequest]
    ) -> Response:
        arrived = time.perf_counter()
        try:
            prepared = await self._prepare(
                request,
                kind.parse,
                lambda body, key: parse(self._model, body, body.cache_scope(key)),
            )
        except Exception as error:
            response = await _refuse(request, error)
            outcome = "refused" if response.status_code < 500 else "failed"
        else:
            if prepared:
                body, release, parsed = prepared
                reply = _api(request)(body, parsed, self._model.id)
                return CompletionResponse(reply, self._worker, self._metrics, arrived, release)
            response, outcome = Response(), "aborted"
            log_request(request.scope, outcome)
        self._metrics.requests.labels(outcome).inc()
        return response

    async def _look_up(
        self, request: Request, read: Callable[[Json], F], answer: Callable[[ServedModel, F], Json]
    ) -> Response:
        """Answers a request that runs no model."""
        try:
            prepared = await self._prepare(request, read, lambda body, _: answer(self._model, body))
        except Exception as error:
            return await _refuse(request, error)
        log_request(request.scope, "finished" if prepared else "aborted")
        if not prepared:
            return Response()
        body, release, result = prepared
        release(body.num_choices)
        return JSONResponse(result)

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatBody, parse_chat)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, CompletionBody, parse_completion)

    async def count_tokens(self, request: Request) -> Response:
        return await self._look_up(request, ChatBody.parse, count_tokens)

    async def tokenize(self, request: Request) -> Response:
        return await self._look_up(request, tokenize_body, tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._look_up(request, DetokenizeBody.parse, detokenize)

    async def models(self, request: Request) -> Response:
        self._access.check_key(request)
        return JSONResponse({"object": "list", "data": [self._description]})

    async def model(self, request: Request, name: str) -> Response:
        self._access.check_key(request)
        self._model.check_name(name)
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


def _path_hint(request: Request) -> str:
    """Names the route that a path misses by a /v1 too few or too many."""
    bare = re.sub(r"^(/v1(?=/))*/*", "/", request.scope["path"])
    meant = [route.path for route in request.app.routes if route.path in (bare, f"/v1{bare}")]
    return f". The path is {meant[0]}, so check the client's base URL." if meant else ""


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = _path_hint(request) if error.status_code == 404 else ""
        error = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.url.path[:100]}{hint}"
        )
    refusal = api_error(error)
    log_request(request.scope, refusal)
    return JSONResponse(_api(request).error(refusal), refusal.status)


def make_server(
    model: ServedModel, access: Access, learning: Learning | None = None
) -> uvicorn.Server:
    """Returns a server that finishes the requests in flight when it is told to exit."""
    routes = _Routes(model, access, learning)
    app = FastAPI(
        lifespan=routes.lifespan, dependencies=[Depends(access.check_site)], openapi_url=None
    )
    for path in "/v1/chat/completions", *_APIS:
        app.post(path)(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/messages/count_tokens")(routes.count_tokens)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/")(chat_page)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for kind in ApiError, HTTPException:
        app.add_exception_handler(kind, _refuse)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
    config = uvicorn.Config(
        app,
        lifespan="on",
        http=TimedProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)
