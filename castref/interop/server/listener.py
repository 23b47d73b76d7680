"""`serve`: the listening socket, the limits on its connections, and shutdown."""

import asyncio
import os
import socket
import sys
import time
import warnings
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import h11
import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from castref.interop.server.app import Service, create_app
from castref.interop.server.monitoring import logging_requests
from castref.model import load
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, CastrefWarning, check_integer, check_number

_CLIENT_SECONDS = 30.0  # for a client to send its request, or to take the next piece of its reply
_SPARE_CONNECTIONS = 512  # beyond those of the requests in hand
_ACCEPTED_AT_ONCE = 8  # a few times as many may be open before they are counted
_BACKLOG = 2048  # connections that wait in the kernel, where they take no descriptor
_LAST_WORDS = 2.0  # seconds in which clients can take their errors, once the time for replies is up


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
    bits: float | None = None,
    shutdown_seconds: float = 5,
    no_api_key: bool = False,
    **options: Any,
) -> None:
    """Serve until Ctrl-C or SIGTERM, and then give the requests in hand ``shutdown_seconds`` to finish.

    Port 0 takes any free one. A ``host`` that is not the loopback needs an ``api_key``, or ``no_api_key``. The other
    options are those of `create_app`.
    """
    check_number("shutdown_seconds", shutdown_seconds, 0)
    has_key = options.get("api_key") is not None
    if has_key and no_api_key:
        raise CastrefError("give an API key or --no-api-key, and not both")
    with listen(host, port) as listener:  # before the slow part
        address, port = listener.getsockname()[:2]
        if not (ip_address(address).is_loopback or has_key or no_api_key):
            raise CastrefError(f"anyone who can reach {host!r} could use the model; give --api-key, or --no-api-key")
        name = name or Path(model).name.removesuffix(".safetensors")
        loaded = load(model, device, threads, context=context, kv_dtype=kv_dtype, bits=bits)
        app = create_app(loaded, name, **options)
        shown = f"[{address}]" if ":" in address else address
        print(f"serving {name}, {loaded.description}, at http://{shown}:{port}/v1", file=sys.stderr, flush=True)
        DrainingServer(app, shutdown_seconds).run([listener])


def listen(host: str, port: int) -> socket.socket:
    check_integer("port", port, 0, 65535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise CastrefError(f"cannot listen on {host} port {port} ({error}); give another --host or --port") from None
    # Connections inherit this. Without it, a reply's body waits some 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Connection(H11Protocol):
    """Limits how long a connection may stall, and how many are open.

    uvicorn times only the wait between two requests, and its ``limit_concurrency`` closes no silent connection.
    """

    def __init__(self, most: int, **options: Any) -> None:
        super().__init__(**options)
        self._most = most
        self._timer = self.loop.call_later(_CLIENT_SECONDS, self._time_out)

    @property
    def _awaits_request(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` marks every write that has to wait
        if len(self.connections) > self._most:
            idle = [each for each in self.connections if isinstance(each, _Connection) and each._awaits_request]
            min(idle, key=lambda each: each._timer.when())._hang_up()  # the oldest, or it could lock new clients out

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(_CLIENT_SECONDS, self._time_out)

    def _time_out(self) -> None:
        """Otherwise it is the client that waits, for the model."""
        if self._awaits_request or self.flow.write_paused:
            self._hang_up()

    def _hang_up(self) -> None:
        self.connections.discard(self)
        self.transport.abort()


def _connection_limit(requests: int) -> int:
    """At most half of the process's descriptors, which leaves enough for its files and for `_ACCEPTED_AT_ONCE`."""
    wanted = requests + _SPARE_CONNECTIONS
    descriptors = os.sysconf("SC_OPEN_MAX") if sys.platform != "win32" else -1
    most = wanted if descriptors < 0 else min(wanted, descriptors // 2)
    if most <= requests:
        message = f"{descriptors:,} file descriptors allow only {most:,} connections"
        warnings.warn(f"{message}; raise `ulimit -n`, or lower --queue", CastrefWarning, stacklevel=2)
    return most


class DrainingServer(uvicorn.Server):
    """It goes on listening while the requests in hand finish, so that new ones get 503 and not a refused connection."""

    def __init__(self, app: Starlette, shutdown_seconds: float) -> None:
        self._api: Service = app.state.service
        connection: Any = partial(_Connection, _connection_limit(self._api.settings.max_requests))
        super().__init__(
            uvicorn.Config(app, http=connection, ws="none", backlog=_ACCEPTED_AT_ONCE, log_level="warning")
        )
        self._seconds = shutdown_seconds

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self.capture_signals(), logging_requests():  # the log is flushed before a signal is raised again
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            listener.listen(_BACKLOG)  # asyncio has one setting for this and for how many it accepts at once

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = time.monotonic() + self._seconds
        await self._api.drain(lambda: self.force_exit or time.monotonic() >= deadline)  # a second Ctrl-C forces it
        self.force_exit = False  # or uvicorn would cancel the replies, each with a traceback
        timer = asyncio.get_running_loop().call_later(_LAST_WORDS, self._hang_up)
        await super().shutdown(sockets)
        timer.cancel()

    def _hang_up(self) -> None:
        """On clients that neither finish their request nor read its reply."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
