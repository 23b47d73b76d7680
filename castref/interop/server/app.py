"""The ASGI application: its routes, and how many requests it holds."""

import asyncio
import json
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from castref.interop.server.access import Access
from castref.interop.server.apis.base import Api, WriterFactory
from castref.interop.server.apis.completions import CHAT, COMPLETIONS
from castref.interop.server.apis.messages import MESSAGES, counted_body
from castref.interop.server.apis.responses import NO_STATE, RESPONSES
from castref.interop.server.bodies import ApiError
from castref.interop.server.monitoring import Metrics, Record, Recorded
from castref.interop.server.reply import Reply
from castref.interop.server.requests import Defaults, Request, chat_prompt, prepare
from castref.interop.server.scheduler import Scheduler
from castref.interop.server.sending import end_when_gone, error_response, json_response, send_stream, send_whole
from castref.model import Model
from castref.text.messages import checked_variables
from castref.text.settings import settle
from castref.text.structured.guidance import vocabulary
from castref.text.thinking import chosen_budget, with_thinking
from castref_engine.errors import CastrefError, CastrefWarning, check_integer

# Large bodies are parsed one at a time, in a lane of their own, so they take bounded memory and delay no small one.
_LARGE_BODY, _SMALL_AT_ONCE = 1 << 16, 4
_MAX_LARGE_BODIES = 64  # that are arriving, or waiting for their turn
_SENDER_HEADERS = ("x-forwarded-for", "authorization", "x-api-key")  # a proxy's clients all have its address

_T = TypeVar("_T")


def create_app(
    model: Model,
    name: str,
    *,
    api_key: str | None = None,
    batch: int = 8,
    queue: int = 64,
    max_body: int = 1 << 20,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    kv_memory: int | None = None,
    cors_origin: str | Sequence[str] = (),
    allow_host: str | Sequence[str] = (),
    think: bool | None = None,
    thinking_budget: int | None = None,
) -> Starlette:
    """An ASGI application. It logs each request to the logger ``castref.requests``.

    Args:
        batch: how many choices are decoded together.
        queue: how many more requests may wait.
        max_body: the most bytes of a request.
        chat_template_kwargs: the chat template's variables, where a request does not give them.
        kv_memory: the most bytes of all KV caches; by default half of the device's spare memory.
        cors_origin: the origins whose pages may call the server, or "*" for all.
        allow_host: the names beside the loopback's by which a server with no key may be called, or "*" for all.
        think: whether the model thinks, where a request does not say; by default its template decides.
        thinking_budget: the tokens after which a thought is closed, where a request does not say.
    """
    for label, value, least in (("batch", batch, 1), ("queue", queue, 0), ("max_body", max_body, 1)):
        check_integer(label, value, least)
    if kv_memory is not None:
        check_integer("kv_memory", kv_memory, 1)
    access = Access(api_key, _listed(cors_origin), [host.lower().strip("[]") for host in _listed(allow_host)])
    variables = checked_variables(with_thinking(model.checkpoint.text, chat_template_kwargs, think))
    chosen_budget(None, thinking_budget)
    settings = Settings(name, batch + queue, max_body, Defaults(variables, thinking_budget, think))
    settle(model.generation_config, {})  # a fault in it is for whoever starts the server to hear of, not for a client
    tokenizer = model.tokenizer
    with suppress(CastrefError):  # a request that needs it will be told why not
        vocabulary(tokenizer)  # now, since it holds up every Python thread
    scheduler = Scheduler(model.decoder, batch, kv_memory)
    if (caches := scheduler.caches).context < model.decoder.context:
        message = f"{caches.budget:,} bytes of KV cache limit the context to {caches.context:,} tokens"
        warnings.warn(f"{message}; raise --kv-memory for more", CastrefWarning, stacklevel=2)
    metrics = Metrics(scheduler)
    service = Service(model, settings, access, scheduler, metrics)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(scheduler.close)

    app = Starlette(
        routes=service.routes,
        middleware=[Middleware(Recorded, metrics=metrics), *access.middleware()],
        exception_handlers={HTTPException: service.no_route},
        lifespan=lifespan,
    )
    app.state.service = service
    return app


def _listed(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


@dataclass(frozen=True)
class Settings:
    name: str
    max_requests: int  # running, waiting, or not yet read by their clients
    max_body: int
    defaults: Defaults


class Service:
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
        self.routes = [
            self._route("GET", "/health", self._health),
            self._route("GET", "/metrics", self._prometheus),
            self._route("GET", "/v1/models", self._models),
            self._route("GET", "/v1/models/{name:path}", self._models),
            self._route("POST", "/v1/completions", partial(self._complete, COMPLETIONS)),
            self._route("POST", "/v1/chat/completions", partial(self._complete, CHAT)),
            self._route("POST", "/v1/responses", partial(self._complete, RESPONSES)),
            self._route("POST", "/v1/messages", partial(self._complete, MESSAGES)),
            self._route("POST", "/v1/messages/count_tokens", self._count_tokens),
        ]

    async def no_route(self, http: HttpRequest, error: Any) -> Response:
        path = http.url.path
        message = f"{error.detail.lower()}; the routes are {', '.join(route.name for route in self.routes)}"
        message = NO_STATE if path.startswith(("/v1/responses/resp_", "/v1/conversations")) else message
        return error_response(ApiError(error.status_code, message), _api_at(path))

    async def drain(self, time_is_up: Callable[[], bool]) -> None:
        """Refuse new requests, wait for those in hand, and end what is left with an error."""
        self._draining = True
        while self._replies and not time_is_up():
            await asyncio.sleep(0.05)
        for reply in self._replies:
            reply.end(ApiError(503, "the server shut down before the reply was finished", code="shutting_down"))

    def _route(self, method: str, path: str, handler: Callable[[HttpRequest], Awaitable[ASGIApp]]) -> Route:
        shown = path.replace(":path", "")

        async def endpoint(http: HttpRequest) -> ASGIApp:
            http.scope["record"].route = shown
            try:
                self._access.check(http, needs_key=path != "/health")
                if path != "/metrics":
                    self._check_open()
                return await handler(http)
            except Exception as error:
                return error_response(error, _api_at(path))

        return Route(path, endpoint, methods=[method], name=f"{method} {shown}")

    def _check_open(self) -> None:
        if self._draining:
            raise ApiError(503, "the server is shutting down", code="shutting_down")

    def _check_room(self) -> None:
        self._check_open()
        if len(self._replies) >= self.settings.max_requests:
            message = f"the server has {len(self._replies)} requests in hand; try again shortly"
            raise ApiError(429, message, code="queue_full")

    async def _health(self, http: HttpRequest) -> Response:
        return json_response({"status": "ok"} | self._scheduler.load())

    async def _prometheus(self, http: HttpRequest) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, http: HttpRequest) -> Response:
        entry = {"id": self.settings.name, "object": "model", "created": self._started, "owned_by": "castref"}
        entry |= self._served
        return json_response(entry if "name" in http.path_params else {"object": "list", "data": [entry]})

    async def _count_tokens(self, http: HttpRequest) -> Response:
        def count(given: Any) -> int:
            return len(chat_prompt(counted_body(given), self._model, None, self.settings.defaults)[0])

        return json_response({"input_tokens": await self._receive(http, count)})

    async def _complete(self, api: Api, http: HttpRequest) -> ASGIApp:
        client = (http.client and http.client.host, *map(http.headers.getlist, _SENDER_HEADERS))

        def prepared(given: Any) -> tuple[Request, WriterFactory]:
            body, new_writer = api.read(given)
            return prepare(
                body, self._model, self._scheduler.caches.context, self.settings.defaults, client
            ), new_writer

        request, new_writer = await self._receive(http, prepared)
        self._check_room()
        record: Record = http.scope["record"]
        reply = Reply(request, record)
        writer = new_writer(reply, self._model.tokenizer, self.settings.name)
        self._scheduler.submit(reply.jobs)
        self._replies.add(reply)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            watcher = asyncio.create_task(end_when_gone(receive, reply))
            try:
                await (send_stream(reply, writer, record, send) if request.stream else send_whole(reply, writer, send))
            except Exception as error:  # nothing has been sent yet
                await error_response(error, api)(scope, receive, send)
            finally:
                watcher.cancel()
                reply.release()
                self._replies.discard(reply)
                record.usage = reply.usage()

        return respond

    async def _receive(self, http: HttpRequest, read: Callable[[Any], _T]) -> _T:
        """What ``read`` makes of the body's JSON."""
        data, large, most = bytearray(), False, self.settings.max_body
        stated = http.headers.get("content-length", "")
        _check_size(int(stated) if stated.isdigit() else 0, most)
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
                result, error = await run_in_threadpool(_parsed, data, read)
        finally:
            self._large_bodies -= large
        if error:
            raise ApiError(*error)
        return result


def _parsed(data: bytearray, read: Callable[[Any], Any]) -> tuple[Any, tuple[Any, ...]]:
    """Gives the result, or the arguments of its error: the error itself would keep the whole prompt alive."""
    try:
        given = json.loads(data)
    except (ValueError, RecursionError) as error:
        return None, (400, f"the body is not valid JSON ({error})")
    try:
        return read(given), ()
    except RecursionError:
        return None, (400, "the body is nested too deeply")
    except ApiError as error:
        return None, error.args


def _api_at(path: str) -> Api:
    """Whose shape an error there has."""
    return MESSAGES if path.startswith("/v1/messages") else CHAT


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ApiError(413, f"the body is over the limit of {most:,} bytes", code="request_too_large")
