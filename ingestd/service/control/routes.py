"""The routes of `control`, and who may use them. They run on the server's own thread."""

import asyncio
import ipaddress
import logging
import re
import secrets
from collections.abc import Coroutine
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ingestd.config.schema import ControlSettings
from ingestd.results.control import MAX_WAIT_S, read_token
from ingestd.service.control.prepared_series import PreparedSeries
from ingestd.service.control.regions import read_move
from ingestd.service.control.request import RefusalError, read_request
from ingestd.service.reload import Reloader
from ingestd.service.throttled_server import Allowance, ThrottledServer
from ingestd.util.logs import printable

MAX_BODY_BYTES = 64 << 10
# A request may wait for a matrix to be built, which can take minutes.
_ALLOWANCE = Allowance(cpu_share=0.25, burst_s=1, connections=128, lifetime_s=900)
_ROUTES = "POST /series, GET and DELETE /series/ID, and POST /reload"
# Like all under /page/, it is the dashboard's alone, and may change with it.
_REGIONS_ROUTE = "/page/regions"

logger = logging.getLogger(__name__)


class ControlService:
    """The constructor binds and reads the token, or raises UserError."""

    def __init__(
        self,
        settings: ControlSettings,
        prepared: PreparedSeries,
        reloader: Reloader,
        dashboard_port: int | None,
    ) -> None:
        self._dashboard_port = dashboard_port
        self._token = read_token(settings.token_file) if settings.token_file else None
        self._prepared = prepared
        self._reloader = reloader
        self._daemons_loop = asyncio.get_running_loop()

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not self._is_from_dashboard(request):
                return await self._answer(request, handler)
            # Before a page may send JSON to another port, its browser asks with OPTIONS and no token.
            response = web.Response() if request.method == "OPTIONS" else await self._answer(request, handler)
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Allow-Headers"] = "Authorization, Content-Type"
            return response

        app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        self._server = ThrottledServer(settings.address, "control", app, _ALLOWANCE)
        app.router.add_post("/series", self._post_series)
        app.router.add_get("/series/{id}", self._get_series)
        app.router.add_delete("/series/{id}", self._delete_series)
        app.router.add_post("/reload", self._post_reload)
        app.router.add_post(_REGIONS_ROUTE, self._post_regions)

    async def serve(self) -> None:
        """Serve until cancelled."""
        await self._server.serve()

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_sender(request)
            return await handler(request)
        except RefusalError as refusal:
            return _json({"error": str(refusal)}, refusal.status)
        except web.HTTPRequestEntityTooLarge:
            return _json({"error": f"a request may have {MAX_BODY_BYTES} bytes"}, 413)
        except web.HTTPClientError as refusal:
            return _json({"error": f"the routes are {_ROUTES}"}, refusal.status)

    def _is_from_dashboard(self, request: web.Request) -> bool:
        """Whether the daemon's own page, opened under the same host name, is moving a region."""
        if self._dashboard_port is None or request.path != _REGIONS_ROUTE:
            return False
        host = re.sub(r":[0-9]+$", "", request.headers.get("Host", ""))
        return request.headers.get("Origin") == f"http://{host}:{self._dashboard_port}".removesuffix(":80")

    def _check_sender(self, request: web.Request) -> None:
        # Browsers add these to what a page sends, and a page cannot take them away.
        is_from_page = "Origin" in request.headers or "Sec-Fetch-Site" in request.headers
        if is_from_page and not self._is_from_dashboard(request):
            raise RefusalError(403, "requests from a browser are refused")
        if self._token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
                raise RefusalError(
                    401, "the token is missing or wrong; send it as Authorization: Bearer TOKEN"
                )
        elif not _is_loopback(request.headers.get("Host", "localhost")):
            # A page can have its own name resolve to 127.0.0.1.
            raise RefusalError(403, "without a token, the daemon must be addressed as 127.0.0.1 or localhost")

    async def _post_series(self, request: web.Request) -> web.Response:
        body = await _json_body(request)
        return _json(await self._on_daemon(self._prepared.prepare(read_request(body))))

    async def _get_series(self, request: web.Request) -> web.Response:
        try:
            if not (wait_s := float(request.query.get("wait", 0))) >= 0:
                raise ValueError
        except ValueError:
            raise RefusalError(400, "wait is a number of seconds") from None
        return _json(
            await self._on_daemon(self._prepared.describe(request.match_info["id"], min(wait_s, MAX_WAIT_S)))
        )

    async def _delete_series(self, request: web.Request) -> web.Response:
        return _json(await self._on_daemon(self._prepared.withdraw(request.match_info["id"])))

    async def _post_reload(self, request: web.Request) -> web.Response:
        if self._reloader.is_closed:
            raise RefusalError(409, "the daemon is stopping")
        outcome = await self._on_daemon(self._reloader.reload())
        return _json(outcome, 422 if outcome["error"] else 200)

    async def _post_regions(self, request: web.Request) -> web.Response:
        move = read_move(await _json_body(request))
        if self._reloader.is_closed:
            raise RefusalError(409, "the daemon is stopping")
        outcome = await self._on_daemon(self._reloader.change(move.applied_to))
        if outcome["error"]:
            return _json(outcome, 422)
        logger.info("%s has set, until the next reload, %s", request.remote, printable(str(move)))
        return _json(outcome | {"setting": str(move)})

    async def _on_daemon(self, work: Coroutine[Any, Any, dict[str, Any]]) -> dict[str, Any]:
        """It is finished even if the client hangs up, since half a change would be worse."""
        return await asyncio.shield(
            asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._daemons_loop))
        )


async def _json_body(request: web.Request) -> bytes:
    # A form in an old browser has no Origin, but cannot say that it is JSON.
    body = await request.read()
    if body and "Content-Type" in request.headers and request.content_type != "application/json":
        raise RefusalError(415, "send the body with Content-Type: application/json")
    return body


def _is_loopback(host_header: str) -> bool:
    host = host_header[1:].partition("]")[0] if host_header.startswith("[") else host_header.partition(":")[0]
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _json(content: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")
