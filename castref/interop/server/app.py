"""The ASGI application: its routes, who may call them, and how many requests it holds."""

import asyncio
import hmac
import json
import logging
import re
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from castref.interop.server.monitoring import CLIENT_LEFT, Metrics, Record, Recorded
from castref.interop.server.protocol import ApiError, Body, ChatBody, CompletionBody
from castref.interop.server.replies import Reply
from castref.interop.server.requests import Request, prepare
from castref.interop.server.scheduler import Scheduler
from castref.model import Model
from castref.text.grammar import vocabulary
from castref.text.messages import checked_variables
from castref.text.settings import settle
from castref_engine.errors import CastrefError, CastrefWarning, check_integer

# Large bodies are parsed one at a time, in a lane of their own, so they take bounded memory and delay no small one.
_LARGE_BODY, _SMALL_AT_ONCE = 1 << 16, 4
_MAX_LARGE_BODIES = 64  # that are arriving, or waiting for their turn
_WRITE_BYTES = 1 << 16  # of a reply at a time, so that a client that does not read keeps its place in the queue
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(
    model: Model,
    name: str,
    *aliases: str,
    api_key: str | None = None,
    batch: int = 8,
    queue: int = 64,
    max_body: int = 1 << 20,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    kv_memory: int | None = None,
    any_model: bool = False,
    cors_origin: str | Sequence[str] = (),
    allow_host: str | Sequence[str] = (),
) -> Starlette:
    """An ASGI application. It logs each request to the logger ``castref.requests``.

    Args:
        batch: how many choices are decoded together.
        queue: how many more requests may wait.
        max_body: the most bytes of a request.
        chat_template_kwargs: the chat template's variables, where a request does not give them.
        kv_memory: the most bytes of all KV caches; by default half of the device's spare memory.
        any_model: answer whatever model a request names.
        cors_origin: the origins whose pages may call the server, or "*" for all.
        allow_host: the names beside the loopback's by which a server with no key may be called, or "*" for all.
    """
    for label, value, least in (("batch", batch, 1), ("queue", queue, 0), ("max_body", max_body, 1)):
        check_integer(label, value, least)
    if kv_memory is not None:
        check_integer("kv_memory", kv_memory, 1)
    access = Access(api_key, _listed(cors_origin), [host.lower().strip("[]") for host in _listed(allow_host)])
    settings = Settings((name, *aliases), any_model, batch + queue, max_body, checked_variables(chat_template_kwargs))
    settle(model.generation_config, {})  # a fault in it is for whoever starts the server to hear of, not for a client
    tokenizer = model.tokenizer
    with suppress(CastrefError):  # a request that needs it will be told why not
        vocabulary(tokenizer)  # now, since it holds up every Python thread
    scheduler = Scheduler(model.decoder, batch, kv_memory)
    if (caches := scheduler.caches).context < model.decoder.context:
        message = f"{caches.budget:,} bytes of KV cache limit the context to {caches.context:,} tokens"
        warnings.warn(f"{message}; raise --kv-memory for more", CastrefWarning, stacklevel=2)
    metrics = Metrics(scheduler)
    api = Api(model, settings, access, scheduler, metrics)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(scheduler.close)

    app = Starlette(
        routes=api.routes(),
        middleware=[Middleware(Recorded, metrics=metrics), *access.middleware()],
        exception_handlers={HTTPException: _http_error},
        lifespan=lifespan,
    )
    app.state.api = api
    return app


def _listed(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


@dataclass(frozen=True)
class Access:
    """Who may call the server.

    Any web page can make a browser post to the loopback, and can read the reply by pointing its own domain there (DNS
    rebinding). The browser names that page in ``Origin``, and that domain in ``Host``.
    """

    api_key: str | None
    origins: list[str]
    hosts: list[str]

    def __post_init__(self) -> None:
        if self.api_key == "":
            raise CastrefError("the API key is empty; leave it out to serve without one")
        for origin in self.origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\sA-Z]+", origin):  # no browser would ever send it
                raise CastrefError(
                    f"an origin is like https://example.com, in lower case and with no path; got {origin!r}"
                )
        for host in self.hosts:
            if not (re.fullmatch(r"\*|[\w.-]+", host) or _address(host)):
                raise CastrefError(f"a host is a name or an address, with no scheme, port or path; got {host!r}")

    def middleware(self) -> list[Middleware]:
        rules: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        cors = Middleware(CORSMiddleware, allow_origins=self.origins, expose_headers=["Retry-After"], **rules)
        return [cors] if self.origins else []

    def check(self, http: HttpRequest, needs_key: bool) -> None:
        origin = http.headers.get("origin")
        if http.method == "POST" and origin is not None and not {origin, "*"} & set(self.origins):
            message = f"pages of {origin!r:.80} may not call this server; start it with --cors-origin"
            raise ApiError(403, message, code="origin_not_allowed")
        if self.api_key is None:
            self._check_host(http)
        elif needs_key:
            scheme, _, key = http.headers.get("authorization", "").encode("latin-1").partition(b" ")
            if not (scheme.lower() == b"bearer" and hmac.compare_digest(key, self.api_key.encode())):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_host(self, http: HttpRequest) -> None:
        host = re.sub(r":\d*$", "", http.headers.get("host", "")).lower().strip("[]")
        if address := _address(host):
            local = address.is_loopback
        else:  # a socket's own end is an address, so a name there is that of a client within this process
            local = host in ("localhost", (http.scope.get("server") or [None])[0])
        if not (local or {host, "*"} & set(self.hosts)):
            message = f"with no API key, this server does not answer as {host!r:.80}; start it with --allow-host"
            raise ApiError(403, message, code="host_not_allowed")


def _address(host: str) -> Any:
    with suppress(ValueError):
        return ip_address(host)
    return None


@dataclass(frozen=True)
class Settings:
    names: tuple[str, ...]
    any_model: bool
    max_requests: int  # running, waiting, or not yet read by their clients
    max_body: int
    variables: Mapping[str, Any]  # of the chat template


class Api:
    def __init__(
        self, model: Model, settings: Settings, access: Access, scheduler: Scheduler, metrics: Metrics
    ) -> None:
        self.settings, self._access = settings, access
        self._model, self._scheduler, self._metrics = model, scheduler, metrics
        self._started = int(time.time())
        self._served = {"dtype": model.dtype, "bits": model.bits, "device": model.device}
        self._large_lane, self._small_lane = asyncio.Semaphore(1), asyncio.Semaphore(_SMALL_AT_ONCE)
        self._large_bodies = 0
        self._replies: set[Reply] = set()
        self._draining = False

    def routes(self) -> list[Route]:
        return [
            self._route("/health", self._health, "GET"),
            self._route("/metrics", self._prometheus, "GET"),
            self._route("/v1/models", self._models, "GET"),
            self._route("/v1/models/{name:path}", self._models, "GET"),
            self._route("/v1/completions", partial(self._complete, CompletionBody), "POST"),
            self._route("/v1/chat/completions", partial(self._complete, ChatBody), "POST"),
        ]

    async def drain(self, time_is_up: Callable[[], bool]) -> None:
        """Refuse new requests, wait for those in hand, and end what is left with an error."""
        self._draining = True
        while self._replies and not time_is_up():
            await asyncio.sleep(0.05)
        for reply in self._replies:
            reply.end(ApiError(503, "the server shut down before the reply was finished", code="shutting_down"))

    def _route(self, path: str, handler: Callable[[HttpRequest], Awaitable[ASGIApp]], method: str) -> Route:
        async def endpoint(http: HttpRequest) -> ASGIApp:
            http.scope["record"].route = path.replace(":path", "")
            try:
                self._access.check(http, needs_key=path != "/health")
                if path != "/metrics":
                    self._check_open()
                return await handler(http)
            except Exception as error:
                return _error_response(error)

        return Route(path, endpoint, methods=[method])

    def _check_open(self) -> None:
        if self._draining:
            raise ApiError(503, "the server is shutting down", code="shutting_down")

    def _check_room(self) -> None:
        self._check_open()
        if len(self._replies) >= self.settings.max_requests:
            message = f"the server has {len(self._replies)} requests in hand; try again shortly"
            raise ApiError(429, message, code="queue_full")

    def _check_model(self, name: str | None) -> None:
        names = self.settings.names
        if not (name is None or name in names or self.settings.any_model):
            raise ApiError(404, f"this server has the model {names[0]!r}, not {name!r:.80}", "model", "model_not_found")

    async def _health(self, http: HttpRequest) -> Response:
        return _json({"status": "ok"} | self._scheduler.load())

    async def _prometheus(self, http: HttpRequest) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, http: HttpRequest) -> Response:
        self._check_model(name := http.path_params.get("name"))
        entry = {"id": self.settings.names[0], "object": "model", "created": self._started, "owned_by": "castref"}
        entry |= self._served
        return _json({"object": "list", "data": [entry]} if name is None else entry)

    async def _complete(self, kind: type[Body], http: HttpRequest) -> ASGIApp:
        request = await self._receive(kind, http)
        self._check_room()
        record: Record = http.scope["record"]
        reply = Reply(request, self._model.tokenizer, self.settings.names[0], record)
        self._scheduler.submit(reply.jobs)
        self._replies.add(reply)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            watcher = asyncio.create_task(_end_when_gone(receive, reply))
            try:
                await (_send_stream(reply, record, send) if request.stream else _send_whole(reply, send))
            except Exception as error:  # nothing has been sent yet
                await _error_response(error)(scope, receive, send)
            finally:
                watcher.cancel()
                reply.release()
                self._replies.discard(reply)
                record.usage = reply.usage()

        return respond

    async def _receive(self, kind: type[Body], http: HttpRequest) -> Request:
        data, large, most = bytearray(), False, self.settings.max_body
        stated = http.headers.get("content-length", "")
        _check_size(int(stated) if stated.isdigit() else 0, most)
        # A proxy's clients all have its address, unless it names theirs.
        client = (http.client and http.client.host, *map(http.headers.getlist, ("x-forwarded-for", "authorization")))
        try:
            async for part in http.stream():
                data += part
                _check_size(len(data), most)
                if not large and len(data) > _LARGE_BODY:
                    if self._large_bodies >= _MAX_LARGE_BODIES:
                        raise ApiError(
                            429, f"the server has {_MAX_LARGE_BODIES} large bodies to read", code="queue_full"
                        )
                    large, self._large_bodies = True, self._large_bodies + 1
            async with self._large_lane if large else self._small_lane:
                self._check_room()
                parsed = await run_in_threadpool(self._parse, kind, data, client)
        finally:
            self._large_bodies -= large
        if isinstance(parsed, Request):
            return parsed
        raise ApiError(*parsed)

    def _parse(self, kind: type[Body], data: bytearray, client: object) -> Request | tuple[Any, ...]:
        """Gives the request, or the arguments of its error: the error itself would keep the whole prompt alive."""
        try:
            given = json.loads(data)
        except (ValueError, RecursionError) as error:
            return 400, f"the body is not valid JSON ({error})"
        try:
            body = kind.parse(given)
            self._check_model(body.model)
            return prepare(body, self._model, self._scheduler.caches.context, self.settings.variables, client)
        except RecursionError:
            return 400, "the body is nested too deeply"
        except ApiError as error:
            return error.args


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ApiError(413, f"the body is over the limit of {most:,} bytes", code="request_too_large")


async def _http_error(http: HttpRequest, error: Exception) -> Response:
    return _error_response(error)


def _error_response(error: Exception) -> Response:
    error = _as_api_error(error)
    return _json(error.body, error.status)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, ClientDisconnect):
        return ApiError(CLIENT_LEFT, "the client left")
    if isinstance(error, CastrefError):
        return ApiError(500, str(error))
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed: {type(error).__name__}")


def _json(body: Any, status: int = 200) -> Response:
    headers = {429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


async def _end_when_gone(receive: Receive, reply: Reply) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    reply.end(ClientDisconnect())


async def _write(send: Send, data: bytes, last: bool = False) -> None:
    with suppress(OSError):  # some ASGI servers raise it once the client has left
        for start in range(0, len(data), _WRITE_BYTES):
            end = start + _WRITE_BYTES
            await send(
                {"type": "http.response.body", "body": data[start:end], "more_body": not last or end < len(data)}
            )


async def _send_whole(reply: Reply, send: Send) -> None:
    tokens = {index: own async for index, own in reply.parts()}
    in_order = [tokens[index] for index in range(len(tokens))]
    response = await run_in_threadpool(lambda: _json(reply.whole(in_order)))  # log-probabilities can be many
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await _write(send, bytes(response.body), last=True)


async def _send_stream(reply: Reply, record: Record, send: Send) -> None:
    """The headers wait for the first token, so that an early failure keeps its status."""
    parts = reply.parts()
    part = await anext(parts)
    first = await run_in_threadpool(lambda: _event(reply.chunk(*part)))  # it may echo a long prompt
    await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_STREAM)})
    try:
        await _write(send, first)
        async for part in parts:
            await _write(send, _event(reply.chunk(*part)))
        if reply.request.stream_usage:
            await _write(send, _event(reply.usage_chunk()))
    except Exception as error:
        failure = _as_api_error(error)
        record.status = failure.status
        await _write(send, _event(failure.body))
    await _write(send, b"data: [DONE]\n\n", last=True)


def _event(body: Any) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()
