"""Implements `raykeep panel`, which serves the panel or writes it as one file."""

import ipaddress
import os
import secrets
import socket
from argparse import Namespace
from pathlib import Path
from urllib.parse import urlsplit

from raykeep.errors import RaykeepError
from raykeep.panel import html
from raykeep.panel.figures import Figures, ViewOptions
from raykeep.store.folder import RunFolder
from raykeep.store.rounds import folder_to_show
from raykeep.store.status import read_current_status
from raykeep.util import disk

_RAYS_PORT = 8265


def panel(arguments: Namespace) -> None:
    folder = None if arguments.run is None else disk.local_path(arguments.run).resolve()
    if folder is not None:
        if not RunFolder(folder).supervision.exists():  # as on a further node's own disk
            folder = folder_to_show(RunFolder(folder)).path
        read_current_status(RunFolder(folder))  # refuses what is not a run
    if arguments.html is not None:
        if folder is None:
            raise RaykeepError("--html needs a run folder: raykeep panel RUN --html FILE")
        _write(RunFolder(folder), Path(arguments.html).expanduser())
        return
    from raykeep.panel.server import ServerConfig, serve

    dashboard = _dashboard(arguments.dashboard) if arguments.dashboard or not folder else None
    listener = _listen(arguments.host, arguments.port)
    address, port = listener.getsockname()[:2]
    names = [arguments.host, *arguments.allow_host]
    if ipaddress.ip_address(address).is_unspecified:
        names.append(address := socket.gethostname())
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    token = "" if dashboard else secrets.token_urlsafe(24)
    if dashboard:
        print(f"The dashboard at {dashboard}, with a raykeep tab: {url}/")
    print(
        f"The panel: {url}/raykeep/{f'#token={token}' * bool(token)}\nCtrl-C ends it.", flush=True
    )
    serve(listener, ServerConfig(folder, dashboard, token, tuple(name.lower() for name in names)))


def _write(folder: RunFolder, path: Path) -> None:
    page = html.page(Figures(folder).view(ViewOptions(), everything=True))
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise RaykeepError(f"{path} exists and is not an .html file; choose another name")
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(page.encode())
            return
        disk.replace_file(path, page.encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RaykeepError(f"cannot write {path}: {error.strerror}") from error
    print(f"Wrote {path}. It holds log lines and the config: read it before you share it.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        reason = os.strerror(code) if (code := getattr(error, "errno", 0) or 0) > 0 else error
        raise RaykeepError(f"cannot listen on {host}, port {port}: {reason}") from error


def _dashboard(given: str | None) -> str:
    url = given or os.environ.get("RAY_API_SERVER_ADDRESS")
    if not url:
        ray = os.environ.get("RAY_ADDRESS", "")
        head = ray.removeprefix("ray://").rpartition(":")[0] or "127.0.0.1"
        url = ray if ray.startswith(("http://", "https://")) else f"{head}:{_RAYS_PORT}"
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("that is not an address such as http://HOST:8265")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), timeout=10).close()
    except (ValueError, OSError) as error:
        raise RaykeepError(
            f"there is no Ray dashboard at {url}: {error}. Name it with --dashboard, or show a "
            "run without Ray: raykeep panel RUN"
        ) from error
    return url
