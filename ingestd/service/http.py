"""The routes of `http`, all read-only. Everything here runs on the server's own thread."""

from __future__ import annotations

import base64
import logging
import math
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import PurePath

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ingestd.live.load import LoadMeter
from ingestd.results.control import read_token
from ingestd.results.encoding import RESULT_VERSION
from ingestd.service import metrics
from ingestd.service.dashboard.files import CONTENT_TYPES, read_page, version_of
from ingestd.service.dashboard.live import Live, Wanted
from ingestd.service.throttled_server import Allowance, ThrottledServer
from ingestd.service.view import DaemonView
from ingestd.util.logs import RateLimitedLog

CACHE_S = 0.1
# Bokeh makes its style sheets in the page.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; connect-src 'self'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "ingestd",
}
_TEXT = "text/plain; charset=utf-8"
_BINARY = "application/octet-stream"

log = RateLimitedLog(logging.getLogger(__name__), interval_s=60, burst=3)


class _Cached:
    def __init__(self, render: Callable[[], bytes]) -> None:
        self._render = render
        self._made_at = -math.inf
        self._body = b""

    def __call__(self) -> bytes:
        if time.monotonic() - self._made_at >= CACHE_S:
            self._body, self._made_at = self._render(), time.monotonic()
        return self._body


class HttpService:
    """Serves the dashboard, metrics, status and health. The constructor binds, or raises UserError."""

    def __init__(self, daemon: DaemonView) -> None:
        settings = daemon.config.http
        assert settings
        self._token = read_token(settings.token_file).encode() if settings.token_file else None

        @web.middleware
        async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
            is_open = request.path == "/healthz" or self._may_read(request)
            return await handler(request) if is_open else _ask_for_token(request)

        app = web.Application(middlewares=[require_token, _refuse_in_plain_text])
        self._server = ThrottledServer(settings.address, "http", app, Allowance())
        self._daemon = daemon
        self._meter = LoadMeter(daemon.backend.reading)
        collector, page = metrics.Metrics(daemon, self._meter), read_page()
        daemon.publisher.observers.append(collector.observe)
        self._live = Live(daemon, self._meter, version_of(page))
        self._index = page.pop("index.html")
        self._metrics = _Cached(collector.render)
        self._status = _Cached(self._render_status)
        app.router.add_get("/healthz", self._get_health)
        app.router.add_get("/metrics", _handler(self._metrics, metrics.CONTENT_TYPE))
        app.router.add_get("/status", _handler(self._status, "application/json"))
        app.router.add_get("/page/live", self._get_live)
        app.router.add_get("/page/image", self._get_image)
        app.router.add_get("/", self._get_index)
        for name, body in page.items():
            app.router.add_get(
                f"/page/{name}", _handler(partial(bytes, body), CONTENT_TYPES[PurePath(name).suffix])
            )

    async def serve(self) -> None:
        """Serve until cancelled."""
        await self._server.serve(self._meter.keep_measuring, self._live.keep_up)

    def _may_read(self, request: web.Request) -> bool:
        return self._token is None or secrets.compare_digest(_token_in(request), self._token)

    async def _get_health(self, request: web.Request) -> web.Response:
        if (cause := self._daemon.fault) is None:
            return _response(b"ok\n", _TEXT)
        if not self._may_read(request):  # the cause may name files
            return _response(b"not healthy\n", _TEXT, 503)
        return _response(f"{cause}\n".encode(errors="replace"), _TEXT, 503)

    async def _get_index(self, request: web.Request) -> web.Response:
        response = _response(self._index, CONTENT_TYPES[".html"])
        if control := self._daemon.config.control:
            # The page moves regions by asking the control server itself, so this server grants no rights.
            response.headers["Content-Security-Policy"] += f" http://*:{control.address.port}"
        return response

    async def _get_live(self, request: web.Request) -> web.Response:
        lists = (request.query.getall(key, []) for key in ("show", "have", "keep"))
        return _response(await self._live.answer(Wanted(request.query.get("channel"), *lists)), _BINARY)

    async def _get_image(self, request: web.Request) -> web.Response:
        try:
            image = await self._live.images.fetch(request.query)
        except ValueError as error:
            return _response(f"{error}\n".encode(), _TEXT, 400)
        return _response(b"", _TEXT, 204) if image is None else _response(image.tobytes(), _BINARY)

    def _render_status(self) -> bytes:
        daemon, now = self._daemon, self._meter.load
        envelope = {"version": RESULT_VERSION, "instance": daemon.publisher.instance, "sent": time.time()}
        verdict = {"healthy": daemon.is_healthy, "frames_per_s": now.frames_per_s, "limit": now.limit}
        return msgspec.json.encode(envelope | verdict | daemon.status())


def _token_in(request: web.Request) -> bytes:
    """A program sends it as a bearer token, and a browser as any user's password. Empty if absent."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2].strip()
        except ValueError:
            return b""
    return value.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _ask_for_token(request: web.Request) -> web.Response:
    if "Authorization" in request.headers:  # a browser's first request never has it
        log.warn("token", f"http: refused a wrong token from {request.remote}")
    text = b"give the token: as the password, with any user name, or as Authorization: Bearer TOKEN\n"
    response = _response(text, _TEXT, 401)
    response.headers["WWW-Authenticate"] = 'Basic realm="ingestd"'
    return response


@web.middleware
async def _refuse_in_plain_text(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Replace aiohttp's own 404 and 405, which would give no hint and lack our headers."""
    if request.method not in ("GET", "HEAD"):
        response = _response(b"this server is read-only\n", _TEXT, 405)
        response.headers["Allow"] = "GET, HEAD"
        return response
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return _response(b"not found; the routes are /, /metrics, /status and /healthz\n", _TEXT, 404)


def _handler(body: Callable[[], bytes], content_type: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return _response(body(), content_type)

    return handle


def _response(body: bytes, content_type: str, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers=_HEADERS | {"Content-Type": content_type})
