"""Sends replies and errors over ASGI."""

import json
import logging
from contextlib import suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Send

from castref.interop.server.apis.base import Api, Writer
from castref.interop.server.bodies import ApiError
from castref.interop.server.monitoring import CLIENT_LEFT, Record
from castref.interop.server.reply import Reply
from castref_engine.errors import CastrefError

_WRITE_BYTES = 1 << 16  # of a reply at a time, so that a client that does not read keeps its place in the queue
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def error_response(error: Exception, api: Api) -> Response:
    error = _as_api_error(error)
    return json_response(api.error(error), error.status)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClientDisconnect):
        return ApiError(CLIENT_LEFT, "the client left")
    if isinstance(error, CastrefError):
        return ApiError(500, str(error))
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed: {type(error).__name__}")


def json_response(body: Any, status: int = 200) -> Response:
    headers = {429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


async def end_when_gone(receive: Receive, reply: Reply) -> None:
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


async def send_whole(reply: Reply, writer: Writer, send: Send) -> None:
    tokens = {index: own async for index, own in reply.parts()}
    in_order = [tokens[index] for index in range(len(tokens))]
    response = await run_in_threadpool(lambda: json_response(writer.whole(in_order)))  # log-probabilities can be many
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await _write(send, bytes(response.body), last=True)


async def send_stream(reply: Reply, writer: Writer, record: Record, send: Send) -> None:
    """The headers wait for the first token, so that an early failure keeps its status."""
    parts, failure = reply.parts(), None
    part = await anext(parts)
    first = await run_in_threadpool(lambda: writer.encoded(writer.events(*part)))  # it may echo a long prompt
    await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_STREAM)})
    try:
        await _write(send, first)
        async for part in parts:
            await _write(send, writer.encoded(writer.events(*part)))
    except Exception as error:
        failure = _as_api_error(error)
        record.status = failure.status
    await _write(send, writer.ending(failure), last=True)
