"""What the server tells its operator: a log line for each request, and metrics for Prometheus. Neither has any text."""

import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from castref.interop.server.scheduler import Scheduler

CLIENT_LEFT = 499  # nginx's status for it; nobody reads it

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
_WAITING_LINES = 10_000
_LOG = logging.getLogger("castref.requests")


class Usage(NamedTuple):
    """A request's tokens. The prompt's include the cached ones, and the generated ones the thinking."""

    prompt: int
    cached: int
    generated: int
    thinking: int


@dataclass
class Record:
    """What is known of one request. Its route fills it in."""

    started: float = field(default_factory=time.perf_counter)
    route: str = "other"  # a path that no route has could be anything, so it is not shown
    status: int = CLIENT_LEFT  # a stream that fails gets the error's, though it began with 200
    first_token: float | None = None  # seconds after the start
    usage: Usage | None = None


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "castref", "registry": self.registry}
        self._requests = Counter("requests", "Requests that have ended.", ["route", "status"], **common)
        self._prompt = Counter("prompt_tokens", "Tokens of prompts.", **common)
        self._cached = Counter("cached_tokens", "Tokens of prompts that came from a cache.", **common)
        self._generated = Counter("generated_tokens", "Tokens that were generated.", **common)
        self._first = Histogram("first_token_seconds", "Time to a reply's first token.", buckets=_SECONDS, **common)
        self._whole = Histogram("completion_seconds", "Time to a reply's end.", buckets=_SECONDS, **common)
        for name, meaning, read in (
            ("running", "Choices that are being computed.", lambda: scheduler.load()["running"]),
            ("waiting", "Choices that wait for a place or for memory.", lambda: scheduler.load()["waiting"]),
            ("kv_cache_bytes", "Memory of the running and kept KV caches.", scheduler.cache_bytes),
            ("kv_budget_bytes", "The most memory that KV caches may take.", lambda: scheduler.caches.budget),
            ("pauses", "Times that a choice has given up its KV cache.", lambda: scheduler.pauses),
        ):
            Gauge(name, meaning, **common).set_function(read)

    def count(self, record: Record, seconds: float) -> None:
        self._requests.labels(record.route, record.status).inc()
        if record.usage:
            self._prompt.inc(record.usage.prompt)
            self._cached.inc(record.usage.cached)
            self._generated.inc(record.usage.generated)
            self._whole.observe(seconds)
        if record.first_token is not None:
            self._first.observe(record.first_token)


class Recorded:
    """Middleware that gives each request a `Record`, as ``scope["record"]``, and logs and counts it at its end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope["record"] = Record()

        async def watched(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            seconds = time.perf_counter() - record.started
            self._metrics.count(record, seconds)
            _LOG.info("%s", _line(scope, record, seconds))


def _line(scope: Scope, record: Record, seconds: float) -> str:
    client, method = scope.get("client") or ["-"], scope["method"] if scope["method"] in _METHODS else "other"
    line = f"{client[0]} {method} {record.route} {record.status} seconds={seconds:.3f}"
    if record.first_token is not None:
        line += f" first_token={record.first_token:.3f}"
    if usage := record.usage:
        line += f" prompt={usage.prompt} cached={usage.cached} generated={usage.generated}"
    return line


class _Unblocking(logging.Handler):
    """Writes to standard error from a thread, since a pipe that nobody reads would otherwise stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        self._lines: queue.Queue[str | None] = queue.Queue(_WAITING_LINES)
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="castref-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        note = f"castref: warning: {self._dropped:,} lines of this log were dropped\n" if self._dropped else ""
        try:
            self._lines.put_nowait(f"{note}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(timeout=1)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(2, line.encode(errors="backslashreplace"))  # a thread stuck in sys.stderr would hold its lock


@contextmanager
def logging_requests() -> Iterator[None]:
    """Send the requests' lines to standard error, unless the program has set up logging of its own."""
    if _LOG.hasHandlers():
        yield
        return
    handler, level = _Unblocking(), _LOG.level
    _LOG.addHandler(handler)
    _LOG.setLevel(logging.INFO)
    try:
        yield
    finally:
        _LOG.removeHandler(handler)
        _LOG.setLevel(level)
        handler.finish()
