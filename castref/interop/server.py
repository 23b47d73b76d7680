"""`serve`: OpenAI's completion routes over HTTP."""

import asyncio
import re
import socket
import sys
import time
import warnings
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from castref.interop.monitoring import Metrics, Recorded, logging_requests
from castref.interop.routes import Api, Settings, error_response
from castref.interop.scheduler import Scheduler
from castref.model import Model, load
from castref.text.grammar import vocabulary
from castref.text.messages import checked_variables
from castref.text.settings import settle
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, CastrefWarning, check_integer, check_number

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
    shutdown_seconds: float = 5,
    **options: Any,
) -> None:
    """Serve until Ctrl-C or SIGTERM, and then give the requests in hand ``shutdown_seconds`` to finish.

    Port 0 takes any free one. The other options are those of `create_app`.
    """
    check_number("shutdown_seconds", shutdown_seconds, 0)
    with listen(host, port) as listener:  # before the slow part
        address, port = listener.getsockname()[:2]
        if not ip_address(address).is_loopback and options.get("api_key") is None:
            warnings.warn(
                f"anyone who can reach {host} can use the model; set an API key", CastrefWarning, stacklevel=2
            )
        names = [name] if name else [Path(model).name.removesuffix(".safetensors"), Path(model).name, str(model)]
        app = create_app(load(model, device, threads, context=context, kv_dtype=kv_dtype), *names, **options)
        shown = f"[{address}]" if ":" in address else address
        print(f"serving {names[0]} at http://{shown}:{port}/v1", file=sys.stderr, flush=True)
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
    """
    for label, value, least in (("batch", batch, 1), ("queue", queue, 0), ("max_body", max_body, 1)):
        check_integer(label, value, least)
    if kv_memory is not None:
        check_integer("kv_memory", kv_memory, 1)
    if api_key == "":
        raise CastrefError("the API key is empty; leave it out to serve without one")
    settings = Settings((name, *aliases), any_model, api_key, max_body, checked_variables(chat_template_kwargs))
    cors = _cors([cors_origin] if isinstance(cors_origin, str) else cors_origin)
    settle(model.generation_config, {})  # a fault in it is for whoever starts the server to hear of, not for a client
    tokenizer = model.tokenizer
    with suppress(CastrefError):  # a request that needs it will be told why not
        vocabulary(tokenizer)  # now, since it holds up every Python thread
    scheduler = Scheduler(model.decoder, batch, queue, kv_memory)
    if (caches := scheduler.caches).context < model.decoder.context:
        message = f"{caches.budget:,} bytes of KV cache limit the context to {caches.context:,} tokens"
        warnings.warn(f"{message}; raise --kv-memory for more", CastrefWarning, stacklevel=2)
    metrics = Metrics(scheduler)
    api = Api(model, settings, scheduler, metrics)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(scheduler.close)

    app = Starlette(
        routes=api.routes(),
        middleware=[Middleware(Recorded, metrics), *cors],
        exception_handlers={HTTPException: error_response},
        lifespan=lifespan,
    )
    app.state.api = api
    return app


def _cors(origins: Sequence[str]) -> list[Middleware]:
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\sA-Z]+", origin):  # no browser would ever send it
            raise CastrefError(f"an origin is like https://example.com, in lower case and with no path; got {origin!r}")
    rules: dict[str, Any] = {
        "allow_methods": ["GET", "POST"],
        "allow_headers": ["*"],
        "expose_headers": ["Retry-After"],
    }
    return [Middleware(CORSMiddleware, allow_origins=list(origins), **rules)] if origins else []


class DrainingServer(uvicorn.Server):
    """It goes on listening while the requests in hand finish, so that new ones get 503 and not a refused connection."""

    def __init__(self, app: Starlette, shutdown_seconds: float) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning"))
        self._api: Api = app.state.api
        self._seconds = shutdown_seconds

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self.capture_signals(), logging_requests():  # the log is flushed before a signal is raised again
            await super().serve(sockets)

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
