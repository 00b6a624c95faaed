"""Talks to Ray's dashboard for the panel, always with the viewer's credentials."""

import asyncio
import json
import time
from pathlib import Path

from aiohttp import ClientError, ClientSession, ClientTimeout, DummyCookieJar, web
from multidict import CIMultiDict
from yarl import URL

from raykeep.panel.html import with_tab
from raykeep.store.folder import WATCHDOG

PLAIN = "X-Raykeep-Plain"  # on the panel's own requests, which a hook leaves to Ray
_CREDENTIALS = "Authorization", "X-Ray-Authorization", "Cookie"
_OF_ONE_HOP = {"host", "connection", "keep-alive", "te", "transfer-encoding", "upgrade"}
_TRUSTED_SECONDS = 5.0
_BRIEF = ClientTimeout(total=10)


class Dashboard:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._session = ClientSession(
            cookie_jar=DummyCookieJar(),  # one viewer's cookie must not serve the next
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
            headers={PLAIN: "1"},
            timeout=ClientTimeout(sock_connect=10),
        )
        self._admitted: dict[tuple[str, ...], float] = {}

    async def close(self) -> None:
        await self._session.close()

    def _silent(self, error: Exception) -> web.HTTPException:
        reason = str(error) or type(error).__name__
        return web.HTTPBadGateway(text=f"Ray's dashboard at {self.url} does not answer: {reason}")

    async def _get(self, request: web.Request, path: str) -> bytes:
        headers = {name: request.headers[name] for name in _CREDENTIALS if name in request.headers}
        try:
            async with self._session.get(
                self.url + path, headers=headers, timeout=_BRIEF, allow_redirects=False
            ) as answer:
                if answer.status == 403:  # which is its answer to a wrong token, and 401 to none
                    raise web.HTTPUnauthorized(
                        text="That token is wrong: Ray's dashboard refuses it."
                    )
                if answer.status == 401:
                    raise web.HTTPUnauthorized(text="Ray's dashboard wants its token.")
                if answer.status != 200:
                    raise ClientError(f"status {answer.status}")
                return await answer.read()
        except (ClientError, asyncio.TimeoutError) as error:
            raise self._silent(error) from error

    async def admit(self, request: web.Request) -> None:
        """Raises unless Ray would show this viewer its own data."""
        key, now = tuple(request.headers.get(name, "") for name in _CREDENTIALS), time.monotonic()
        self._admitted = {known: until for known, until in self._admitted.items() if until > now}
        if key not in self._admitted:
            await self._get(request, "/api/version")
            self._admitted[key] = now + _TRUSTED_SECONDS

    async def runs(self, request: web.Request) -> list[Path]:
        """Return the folders of the runs whose watchdog is alive."""
        query = f"filter_keys=name&filter_predicates=%3D&filter_values={WATCHDOG}"
        data = await self._get(request, f"/api/v0/actors?detail=1&limit=1000&{query}")
        try:
            actors = json.loads(data)["data"]["result"]["result"]
            names = [each["repr_name"] or "" for each in actors if each["state"] != "DEAD"]
        except (ValueError, KeyError, TypeError) as error:
            raise web.HTTPBadGateway(text="Ray's list of actors is not as expected.") from error
        lead = f"{WATCHDOG} of "
        return [Path(name.removeprefix(lead)) for name in names if name.startswith(lead)]

    async def index(self, request: web.Request) -> web.Response:
        body, headers = with_tab(await self._get(request, "/")), {"Cache-Control": "no-store"}
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=headers)

    async def relay(self, request: web.Request) -> web.StreamResponse:
        """Pass a request on to Ray, and stream the answer back. A log may have no end."""
        headers = CIMultiDict((k, v) for k, v in request.headers.items() if _goes_on(k))
        url = URL(self.url + request.rel_url.raw_path_qs, encoded=True)
        response = web.StreamResponse()
        try:
            async with self._session.request(
                request.method,
                url,
                headers=headers,
                data=await request.read() or None,
                allow_redirects=False,
            ) as answer:
                response.set_status(answer.status)
                response.headers.extend((k, v) for k, v in answer.headers.items() if _goes_on(k))
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
        except (ClientError, asyncio.TimeoutError, ConnectionError) as error:
            if not response.prepared:
                raise self._silent(error) from error
        return response


def _goes_on(header: str) -> bool:
    return header.lower() not in _OF_ONE_HOP
