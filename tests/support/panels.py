"""`raykeep panel` in a process of its own, and plain requests to it."""

import http.client
import re
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from tests.support.runs import Job


@contextmanager
def served(folder, *arguments):
    """Yields the address of the page."""
    with server(folder, *arguments) as (url, _):
        yield url


@contextmanager
def server(folder, *arguments):
    """Yields that, and the server's process."""
    (logs := folder / "panel-logs").mkdir()
    with Job(logs, "-m", "raykeep", "panel", *arguments) as job:
        found = job.until(lambda: re.search(r"The panel: (\S+)\n", job.stdout), "its address")
        yield found[1], job.process


def ask(url, path, method="GET", token=None, **headers):
    """The path is sent as it is written. Returns the status and the body."""
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
