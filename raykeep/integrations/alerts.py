"""Sends alerts through Apprise: for a death, a lack of memory to come, a divergence and the end."""

import re
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import raykeep
from raykeep.util.log import reporting
from raykeep.util.retries import retried

# By a warning's kind.
_TITLES = {
    "creep": "memory will run out",
    "divergence": "training is diverging",
    "mirror": "news of its mirror",
    "bad_node": "a node has repeated faults",
    "no_step": "it ended well without doing a step",
}
_LONGEST_TEXT, _HELD_SHOWN = 1500, 5
_PAUSES = 1.0, 3.0  # before another try
_INVISIBLE = "\N{ZERO WIDTH SPACE}"


class Alerts(raykeep.Callback):
    """Send to Apprise's `urls` at most `limit` alerts in `seconds`, and always the one for the end.

    Those that the limit holds back are summed up in one, as soon as it allows that.
    """

    own_process = True

    def __init__(
        self, urls: str | Sequence[str], *, limit: int = 5, seconds: float = 600.0
    ) -> None:
        import apprise

        self._urls = [urls] if isinstance(urls, str) else list(urls)
        if not self._urls or limit < 1:
            raise raykeep.RaykeepError("alerts need a URL, and a limit of at least 1")
        for url in self._urls:
            if not apprise.Apprise().add(url):  # not shown whole, as it may hold a token
                raise raykeep.RaykeepError(
                    f"the alert's URL, which begins {url.partition(':')[0][:12]!r}, is none that "
                    "Apprise knows; examples are slack://A/B/C, mailto://... and json://HOST/PATH"
                )
        self._limit = limit
        self._seconds = seconds
        self._since = time.time()  # an earlier launch has told of what came before

    def on_start(self, run: raykeep.RunView) -> None:
        import apprise

        self._run = run
        self._targets = [apprise.Apprise(url) for url in self._urls]
        self._lock = threading.Lock()
        self._sent_at: deque[float] = deque(maxlen=self._limit)
        self._held: list[str] = []

    def on_incident(self, incident: dict[str, Any]) -> None:
        if incident["time"] < self._since:
            return
        when = "" if incident["step"] is None else f" at step {incident['step']}"
        lines = [f"{incident['summary']} ({incident['cause']})", *incident["evidence"]]
        lines += [incident["done"], incident["advice"] and f"Next: {incident['advice']}"]
        self._offer(f"{incident['actor']} died{when}", lines, "failure")

    def on_warning(self, warning: dict[str, Any]) -> None:
        if title := _TITLES.get(warning["kind"]):
            self._offer(title, [warning["text"]], "warning")

    def on_end(self, status: dict[str, Any]) -> None:
        state, title = status["state"], status["state"].replace("dead", "died")
        if status["steps"] is not None:
            title += f" after step {status['step']} of {status['steps']}"
        cause = "" if status["cause"] in (None, "none") else f"Cause: {status['cause']}"
        lines = [cause, status["error"], *status["evidence"]]
        lines += [(status["divergence"] or {}).get("text", "")]
        with self._lock:
            lines += self._take_held()
        kind = {"finished": "success", "stopped": "info"}.get(state, "failure")
        self._send(title, lines, kind)

    def _offer(self, title: str, lines: list[str], kind: str) -> None:
        with self._lock:
            is_full = len(self._sent_at) == self._limit
            wait = self._sent_at[0] + self._seconds - time.monotonic() if is_full else 0.0
            if wait > 0 or self._held:
                if not self._held:
                    (timer := threading.Timer(wait, self._send_held)).daemon = True
                    timer.start()
                self._held.append(f"{title}: {lines[0]}"[:200])
                return
            self._sent_at.append(time.monotonic())
        self._send(title, lines, kind)

    def _take_held(self) -> list[str]:
        held, self._held = self._held, []
        count = f"{len(held)} more alerts were held back; the last of them:"
        return [count, *held[-_HELD_SHOWN:]] if held else []

    def _send_held(self) -> None:
        with self._lock:
            lines = self._take_held()
            self._sent_at.append(time.monotonic())
        if lines:
            with reporting("sending an alert"):
                self._send("more has happened", lines, "warning")

    def _send(self, title: str, lines: list[str], kind: str) -> None:
        path = self._run.path
        text = "\n".join(filter(None, lines))[:_LONGEST_TEXT]
        body = _inert(f"{text}\n{path} on {socket.gethostname()}".strip())
        title = _inert(" ".join(f"{path.name}: {title}".split()))
        left = list(self._targets)

        def deliver() -> None:
            left[:] = [to for to in left if not to.notify(body, title, kind, body_format="text")]
            if left:
                services = ", ".join(str(to[0].service_name) for to in left)
                raise raykeep.RaykeepError(f"an alert could not be delivered through {services}")

        retried(deliver, _PAUSES, lambda error: isinstance(error, raykeep.RaykeepError))()


def _inert(text: str) -> str:
    """Keep a log's text from mentioning anyone, or from forming a link, an image or a tag.

    Apprise escapes plain text for some services only, and chats read mentions even in that.
    """
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]", "", text)
    return re.sub(r"@(?=\w)|<(?=\S)|\](?=\()|`(?=`)", rf"\g<0>{_INVISIBLE}", text)
