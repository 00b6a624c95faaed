"""Serves the panel over HTTP.

| Path | Serves |
|---|---|
| `/raykeep/`, `/raykeep/view` | The page, which holds no data; and its data |
| `/hook/...` | For Ray's `proxy_server_url`: those, and its page with the tab. Otherwise 404 |
| Any other | Ray's dashboard with the tab, if there is one |
"""

import asyncio
import hashlib
import hmac
import ipaddress
import json
import os
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path

from aiohttp import web

from raykeep.errors import RaykeepError
from raykeep.panel import html
from raykeep.panel.dashboard import PLAIN, Dashboard
from raykeep.panel.figures import Figures, ViewOptions
from raykeep.store.folder import RunFolder
from raykeep.util.log import ignoring

_SEARCH_SECONDS = 5.0
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",
    "Referrer-Policy": "no-referrer",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class ServerConfig:
    """What to serve. A viewer needs what the `dashboard` asks for, or without one the `token`."""

    folder: Path | None  # None for whichever runs the cluster has
    dashboard: str | None = None
    token: str = ""
    names: tuple[str, ...] = ()  # by which it may be reached, besides localhost and addresses


class _Panel:
    def __init__(self, settings: ServerConfig) -> None:
        self._settings = settings
        self._dashboard: Dashboard | None = None
        self._runs: dict[str, Figures] = {}
        self._searched_at = -_SEARCH_SECONDS
        # Not on the loop, where a stuck disk would hold up every request to Ray's dashboard.
        self._reader = ThreadPoolExecutor(1, "raykeep-panel")
        if settings.folder is not None:
            self._add(settings.folder)

    def _add(self, path: Path) -> None:
        key = hashlib.sha256(bytes(path)).hexdigest()[:12]
        if key not in self._runs:
            self._runs[key] = Figures(RunFolder(path))

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.cleanup_ctx.append(self._connection)
        for prefix in ("", "/hook"):
            app.router.add_get(f"{prefix}/raykeep", self._to_the_page)
            app.router.add_get(f"{prefix}/raykeep/", self._page)
            app.router.add_get(f"{prefix}/raykeep/view", self._view)
        app.router.add_get("/hook/", self._hooked_index)
        app.router.add_route("*", "/hook/{rest:.*}", self._leave_to_ray)
        app.router.add_route("*", "/{rest:.*}", self._rays_own)
        return app

    async def _connection(self, _: web.Application) -> AsyncIterator[None]:
        self._dashboard = Dashboard(url) if (url := self._settings.dashboard) else None
        yield
        if self._dashboard is not None:
            await self._dashboard.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse an unknown host name, which another site could have pointed at this machine."""
        host = request.headers.get("Host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name not in ("localhost", *self._settings.names):
            try:
                ipaddress.ip_address(name)
            except ValueError:
                text = "This panel does not answer to that host name. Use its address."
                raise web.HTTPMisdirectedRequest(text=text) from None
        return await handler(request)

    async def _to_the_page(self, request: web.Request) -> web.Response:
        raise web.HTTPFound("raykeep/")

    async def _page(self, request: web.Request) -> web.Response:
        return web.Response(text=html.page(), content_type="text/html", headers=_HEADERS)

    async def _view(self, request: web.Request) -> web.Response:
        await self._admit(request)
        if self._dashboard is not None and self._settings.folder is None:
            await self._search(self._dashboard, request)
        asked = request.query.get("run", "")
        key = asked if asked in self._runs else next(reversed(self._runs), None)
        runs = [[each, str(figures.folder.path)] for each, figures in self._runs.items()]
        options = ViewOptions(
            **{f.name: request.query.get(f.name, "") for f in fields(ViewOptions)}
        )

        def answer() -> str:
            found = {"runs": runs, "run": key, "has_ray": self._dashboard is not None}
            try:
                found |= self._runs[key].view(options) if key else {}
            except (RaykeepError, OSError) as error:
                found["unreadable"] = str(error)
            return json.dumps(found, separators=(",", ":"))

        text = await asyncio.get_running_loop().run_in_executor(self._reader, answer)
        return web.Response(text=text, content_type="application/json", headers=_HEADERS)

    async def _admit(self, request: web.Request) -> None:
        if self._dashboard is not None:
            await self._dashboard.admit(request)
            return
        given = request.headers.get("Authorization", "").encode(errors="replace")
        token = self._settings.token
        if not token or not hmac.compare_digest(given, f"Bearer {token}".encode()):
            text = "This panel wants the token in the address that `raykeep panel` printed."
            if given:
                text = f"That token is wrong, or of an earlier start. {text}"
            raise web.HTTPUnauthorized(text=text)

    async def _search(self, dashboard: Dashboard, request: web.Request) -> None:
        if time.monotonic() - self._searched_at >= _SEARCH_SECONDS:
            for path in await dashboard.runs(request):
                self._add(path)
            self._searched_at = time.monotonic()

    async def _hooked_index(self, request: web.Request) -> web.Response:
        if self._dashboard is not None and PLAIN not in request.headers:
            with ignoring(Exception):  # whatever it is, Ray's own page is the better answer
                return await self._dashboard.index(request)
        return await self._leave_to_ray(request)

    async def _leave_to_ray(self, request: web.Request) -> web.Response:
        async for _ in request.content.iter_any():  # an upload must end before its answer
            pass
        return web.Response(status=404)

    async def _rays_own(self, request: web.Request) -> web.StreamResponse:
        signs_in = (request.method, request.path) == ("POST", "/api/authenticate")
        if request.method not in ("GET", "HEAD") and not signs_in:
            raise web.HTTPMethodNotAllowed(request.method, ["GET", "HEAD"])
        if self._dashboard is None:
            raise web.HTTPFound("raykeep/") if request.path == "/" else web.HTTPNotFound()
        if request.path == "/":
            return await self._dashboard.index(request)
        return await self._dashboard.relay(request)


def serve(listener: socket.socket, settings: ServerConfig, *, handle_signals: bool = True) -> None:
    web.run_app(
        _Panel(settings).application(),
        sock=listener,
        print=None,
        access_log=None,
        shutdown_timeout=0.2,
        handle_signals=handle_signals,
        handler_cancellation=True,
    )


def _end_with_the_driver() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":  # as `driver/launch/panel_process.py` starts it
    threading.Thread(target=_end_with_the_driver, daemon=True).start()
    fd, folder, dashboard = sys.argv[1:]
    serve(
        socket.socket(fileno=int(fd)), ServerConfig(Path(folder), dashboard), handle_signals=False
    )
