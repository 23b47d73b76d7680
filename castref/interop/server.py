"""`serve`: OpenAI's completion routes over HTTP."""

import asyncio
import hmac
import json
import socket
import sys
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from castref.interop.openai_replies import Reply
from castref.interop.openai_requests import ApiError, read_request
from castref.interop.scheduler import Busy, Job, Scheduler, Token
from castref.model import Model, load
from castref.text.messages import checked_variables
from castref.text.settings import settle
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, CastrefWarning, check_integer

_CLIENT_LEFT = 499  # nobody reads it


def serve(
    model: Source,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    name: str | None = None,
    kv_dtype: str = "auto",
    **options: Any,
) -> None:
    """Serve until Ctrl-C. Port 0 takes any free one. The other options are those of `create_app`."""
    check_integer("port", port, 0, 65535)
    try:  # before the slow part
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise CastrefError(f"cannot listen on {host} port {port} ({error}); give another --host or --port") from None
    with listener:
        address, port = listener.getsockname()[:2]
        if not ip_address(address).is_loopback and options.get("api_key") is None:
            warnings.warn(
                f"anyone who can reach {host} can use the model; set an API key", CastrefWarning, stacklevel=2
            )
        names = [name] if name else [Path(model).name.removesuffix(".safetensors"), Path(model).name, str(model)]
        app = create_app(load(model, device, threads, context=context, kv_dtype=kv_dtype), *names, **options)
        shown = f"[{address}]" if ":" in address else address
        print(f"serving {names[0]} at http://{shown}:{port}/v1", file=sys.stderr, flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


def create_app(
    model: Model,
    name: str,
    *aliases: str,
    api_key: str | None = None,
    batch: int = 8,
    queue: int = 64,
    max_body: int = 1 << 20,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Starlette:
    """An ASGI application. ``batch`` requests are decoded together, ``queue`` more wait, and bodies count bytes.

    ``chat_template_kwargs`` are the chat template's variables where a request does not give them.
    """
    for label, value, least in (("batch", batch, 1), ("queue", queue, 0), ("max_body", max_body, 1)):
        check_integer(label, value, least)
    if api_key == "":
        raise CastrefError("the API key is empty; leave it out to serve without one")
    variables = checked_variables(chat_template_kwargs)
    settle(model.generation_config, {})  # a fault in it is for whoever starts the server to hear of, not for a client
    api = _Api(model, (name, *aliases), api_key, max_body, variables, Scheduler(model.decoder, batch, queue))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(api.scheduler.close)

    routes = [
        Route("/health", api.health),
        Route("/v1/models", api.guarded(api.models)),
        Route("/v1/models/{name:path}", api.guarded(api.models)),
        Route("/v1/completions", api.guarded(partial(api.complete, chat=False)), methods=["POST"]),
        Route("/v1/chat/completions", api.guarded(partial(api.complete, chat=True)), methods=["POST"]),
    ]
    handlers: Any = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def _json(body: Any, status: int = 200) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, ClientDisconnect):
        return ApiError(_CLIENT_LEFT, "the client left")
    return ApiError(
        500, str(error) if isinstance(error, CastrefError) else f"the server failed: {type(error).__name__}"
    )


async def _error_response(request: Request, error: Exception) -> Response:
    error = _as_api_error(error)
    return _json(error.body, error.status)


class _Api:
    def __init__(
        self,
        model: Model,
        names: tuple[str, ...],
        key: str | None,
        max_body: int,
        variables: Mapping[str, Any],
        scheduler: Scheduler,
    ) -> None:
        self._model, self._names, self._key, self._max_body, self.scheduler = model, names, key, max_body, scheduler
        self._tokenizer, self._started = model.tokenizer, int(time.time())
        self._variables = variables
        self._watchers: set[asyncio.Task[None]] = set()

    def guarded(self, route: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
        async def checked(request: Request) -> Response:
            scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
            if self._key and not (scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key.encode())):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            return await route(request)

        return checked

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok"} | self.scheduler.load())

    async def models(self, request: Request) -> Response:
        entry = {"id": self._names[0], "object": "model", "created": self._started, "owned_by": "castref"}
        if "name" not in request.path_params:
            return _json({"object": "list", "data": [entry]})
        if request.path_params["name"] not in self._names:
            raise ApiError(404, f"this server has only the model {self._names[0]!r}", "model", "model_not_found")
        return _json(entry)

    async def complete(self, request: Request, chat: bool) -> Response:
        body = await self._body(request)
        asked = await run_in_threadpool(read_request, body, self._model, self._names, chat, self._variables)
        events: asyncio.Queue[Token | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(event: Token | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        job = Job(asked.completion, asked.top_logprobs, deliver)
        try:
            self.scheduler.submit(job)
        except Busy as error:
            raise ApiError(429, str(error), code="queue_full") from None
        self._watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, job, events)))
        watcher.add_done_callback(self._watchers.discard)
        tokens, reply = _tokens(events), Reply(job, self._tokenizer, self._names[0], chat)
        if not asked.stream:
            return _json(reply.whole([token async for token in tokens]))
        stream = _stream(await anext(tokens), tokens, reply, asked.stream_usage)  # an early failure keeps its status
        return StreamingResponse(stream, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _body(self, request: Request) -> Any:
        body, stated = bytearray(), request.headers.get("content-length", "")
        too_large = ApiError(413, f"the body is over the limit of {self._max_body:,} bytes", code="request_too_large")
        if stated.isdigit() and int(stated) > self._max_body:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > self._max_body:
                raise too_large
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON ({error})") from None


async def _cancel_when_gone(request: Request, job: Job, events: asyncio.Queue[Token | Exception]) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancelled = True
    events.put_nowait(ClientDisconnect())


async def _tokens(events: asyncio.Queue[Token | Exception]) -> AsyncIterator[Token]:
    while isinstance(event := await events.get(), Token):
        yield event
        if event.finish_reason:
            return
    raise _as_api_error(event)


async def _stream(first: Token, rest: AsyncIterator[Token], reply: Reply, usage: bool) -> AsyncIterator[str]:
    def line(body: Any) -> str:
        return f"data: {json.dumps(body)}\n\n"

    try:
        yield line(reply.chunk(first))
        async for token in rest:
            yield line(reply.chunk(token))
        if usage:
            yield line(reply.usage_chunk())
    except ApiError as error:
        yield line(error.body)
    yield "data: [DONE]\n\n"
