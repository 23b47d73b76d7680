"""Who may call the server."""

import hmac
import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest

from castref.interop.server.bodies import ApiError
from castref_engine.errors import CastrefError


@dataclass(frozen=True)
class Access:
    """The key, and the pages and hosts that are allowed.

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
            keys = [key * (scheme.lower() == b"bearer"), http.headers.get("x-api-key", "").encode("latin-1")]
            if not any(hmac.compare_digest(each, self.api_key.encode()) for each in keys):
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
