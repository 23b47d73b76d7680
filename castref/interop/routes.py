"""The server's routes."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from castref.interop.api_errors import ApiError
from castref.interop.exchange import Exchange
from castref.interop.monitoring import CLIENT_LEFT, Metrics, Record
from castref.interop.openai_replies import Reply
from castref.interop.openai_requests import Order, read_order
from castref.interop.scheduler import Busy, Scheduler, Token
from castref.model import Model
from castref_engine.errors import CastrefError

# Large bodies are read one at a time, in a lane of their own, so they take bounded memory and delay no small one.
_LARGE_BODY, _SMALL_AT_ONCE = 1 << 16, 4
_MOST_UNREAD = 64  # large bodies that wait for their turn
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

Handler = Callable[[Request], Awaitable[Any]]


@dataclass(frozen=True)
class Settings:
    names: tuple[str, ...]
    any_model: bool
    api_key: str | None
    max_body: int
    variables: Mapping[str, Any]  # of the chat template


class Api:
    def __init__(self, model: Model, settings: Settings, scheduler: Scheduler, metrics: Metrics) -> None:
        self._model, self._settings, self._scheduler, self._metrics = model, settings, scheduler, metrics
        self._started = int(time.time())
        self._large_lane, self._small_lane = asyncio.Semaphore(1), asyncio.Semaphore(_SMALL_AT_ONCE)
        self._unread = 0
        self._exchanges: set[Exchange] = set()
        self.draining = False

    def routes(self) -> list[Route]:
        return [
            self._route("/health", self._health, "GET", guarded=False),
            self._route("/metrics", self._prometheus, "GET"),
            self._route("/v1/models", self._models, "GET"),
            self._route("/v1/models/{name:path}", self._models, "GET"),
            self._route("/v1/completions", partial(self._complete, chat=False), "POST"),
            self._route("/v1/chat/completions", partial(self._complete, chat=True), "POST"),
        ]

    async def drain(self, time_is_up: Callable[[], bool]) -> None:
        """Refuse new requests, wait for those in hand, and end what is left with an error."""
        self.draining = True
        while self._exchanges and not time_is_up():
            await asyncio.sleep(0.05)
        for exchange in self._exchanges:
            exchange.end(ApiError(503, "the server shut down before the reply was finished", code="shutting_down"))

    def _route(self, path: str, handler: Handler, method: str, guarded: bool = True) -> Route:
        async def endpoint(request: Request) -> Any:
            request.scope["record"].route = path.replace(":path", "")
            try:
                if guarded:
                    self._check_key(request)
                if path != "/metrics":
                    self._check_open()
                return await handler(request)
            except Exception as error:
                return await error_response(request, error)

        return Route(path, endpoint, methods=[method])

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        wanted = self._settings.api_key
        if wanted and not (scheme.lower() == b"bearer" and hmac.compare_digest(key, wanted.encode())):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_open(self) -> None:
        if self.draining:
            raise ApiError(503, "the server is shutting down", code="shutting_down")

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"} | self._scheduler.load())

    async def _prometheus(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        names = self._settings.names
        entry = {"id": names[0], "object": "model", "created": self._started, "owned_by": "castref"}
        if "name" not in request.path_params:
            return _json({"object": "list", "data": [entry]})
        if request.path_params["name"] not in names and not self._settings.any_model:
            raise ApiError(404, f"this server has only the model {names[0]!r}", "model", "model_not_found")
        return _json(entry)

    async def _complete(self, request: Request, chat: bool) -> Callable[[Scope, Receive, Send], Awaitable[None]]:
        order = await self._order(await self._body(request), chat)
        self._check_open()
        record: Record = request.scope["record"]
        exchange = Exchange(order, record)
        first, *others = exchange.jobs
        reply = Reply(first, self._model.tokenizer, self._settings.names[0], chat, others, order)
        try:
            self._scheduler.submit(first, *others)
        except Busy as error:
            raise ApiError(429, str(error), code="queue_full") from None
        self._exchanges.add(exchange)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            watcher = asyncio.create_task(_end_when_gone(receive, exchange))
            try:
                if order.stream:
                    await _stream(exchange.parts(), reply, order.stream_usage, record, send)
                else:
                    await (await _whole(exchange.parts(), reply))(scope, receive, send)
            except Exception as error:  # nothing has been sent yet
                await (await error_response(request, error))(scope, receive, send)
            finally:
                watcher.cancel()
                exchange.release()
                self._exchanges.discard(exchange)
                record.usage = reply.usage()

        return respond

    async def _body(self, request: Request) -> bytearray:
        body, stated, most = bytearray(), request.headers.get("content-length", ""), self._settings.max_body
        if not (stated.isdigit() and int(stated) > most):
            async for part in request.stream():
                body += part
                if len(body) > most:
                    break
            else:
                return body
        raise ApiError(413, f"the body is over the limit of {most:,} bytes", code="request_too_large")

    async def _order(self, body: bytearray, chat: bool) -> Order:
        """Parsing, the template, the tokenizer and a schema all take time, so they run off the event loop."""
        large = len(body) > _LARGE_BODY
        if large and self._unread >= _MOST_UNREAD:
            raise ApiError(429, f"the server has {_MOST_UNREAD} large requests to read", code="queue_full")
        self._unread += large
        try:
            async with self._large_lane if large else self._small_lane:
                self._check_open()
                read = await run_in_threadpool(self._read, body, chat)
        finally:
            self._unread -= large
        if isinstance(read, Order):
            return read
        raise ApiError(*read)

    def _read(self, body: bytearray, chat: bool) -> Order | tuple[Any, ...]:
        """Gives the order, or the arguments of its error: the error itself would keep the whole prompt alive."""
        try:
            parsed = json.loads(body)
        except (ValueError, RecursionError) as error:
            return 400, f"the body is not valid JSON ({error})"
        settings = self._settings
        names = None if settings.any_model else settings.names
        try:
            return read_order(parsed, self._model, names, chat, settings.variables, self._scheduler.caches.context)
        except RecursionError:
            return 400, "the body is nested too deeply"
        except ApiError as error:
            return error.status, str(error), error.body["error"]["param"], error.body["error"]["code"]


async def error_response(request: Request, error: Exception) -> Response:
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


async def _end_when_gone(receive: Receive, exchange: Exchange) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    exchange.end(ClientDisconnect())


async def _whole(parts: AsyncIterator[tuple[int, list[Token]]], reply: Reply) -> Response:
    tokens = {index: own async for index, own in parts}
    in_order = [tokens[index] for index in range(len(tokens))]
    return await run_in_threadpool(lambda: _json(reply.whole(*in_order)))  # log-probabilities can be many


async def _stream(
    parts: AsyncIterator[tuple[int, list[Token]]], reply: Reply, usage: bool, record: Record, send: Send
) -> None:
    """The headers wait for the first token, so that an early failure keeps its status."""

    async def say(data: str, more: bool = True) -> None:
        with suppress(OSError):  # some ASGI servers raise it once the client has left
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

    index, (token,) = await anext(parts)
    first = await run_in_threadpool(lambda: json.dumps(reply.chunk(token, index)))  # it may echo a long prompt
    await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_STREAM)})
    try:
        await say(first)
        async for index, (token,) in parts:
            await say(json.dumps(reply.chunk(token, index)))
        if usage:
            await say(json.dumps(reply.usage_chunk()))
    except Exception as error:
        failure = _as_api_error(error)
        record.status = failure.status
        await say(json.dumps(failure.body))
    await say("[DONE]", more=False)
