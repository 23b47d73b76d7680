"""Starts an OpenAI-style server on the loopback, and calls it with as little work as a client can do."""

import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

_START_SECONDS = 300


class Timing(NamedTuple):
    first_token: float  # seconds after the request was sent
    end: float
    prompt_tokens: int
    tokens: int


class Server(NamedTuple):
    port: int
    process: subprocess.Popen[bytes]

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=900))

    def ask(self, path: str, body: Any = None) -> tuple[int, Any]:
        """The status and the JSON of the reply. Bytes are sent as they are."""
        with self.connect() as connection:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def time_stream(self, path: str, body: dict[str, Any]) -> Timing:
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        with self.connect() as connection:
            started = time.perf_counter()
            connection.request("POST", path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            events = [(time.perf_counter() - started, line) for line in response if line.startswith(b"data: {")]
        usage = json.loads(events[-1][1].removeprefix(b"data: ")).get("usage") if events else None
        if not usage:
            raise SystemExit(f"error: a stream with status {response.status} ended without its usage: {events[-1:]}")
        return Timing(events[0][0], events[-1][0], usage["prompt_tokens"], usage["completion_tokens"])

    def megabytes(self, field: str = "VmRSS") -> float:
        """The process's resident memory, or with "VmHWM" its peak. Only Linux tells them."""
        found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{self.process.pid}/status").read_text())
        assert found
        return int(found[1]) * 1024 / 1e6


@contextmanager
def started(command: Sequence[str]) -> Iterator[Server]:
    """Run the command with ``--port``, until its /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            server, deadline = Server(port, process), time.monotonic() + _START_SECONDS
            while not _is_healthy(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(
                        f"error: {command[0]} did not start:\n{log.read()[-2000:].decode(errors='replace')}"
                    )
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Server) -> bool:
    with suppress(OSError):
        return server.ask("/health")[0] == 200
    return False
