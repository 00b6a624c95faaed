"""Real clients against a local service that refuses, hangs up, stalls or answers with a status."""

import asyncio
import io
import socket
import threading
import time
import traceback
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import pytest
import requests
from ray.exceptions import GetTimeoutError

from raykeep import ActorLost
from raykeep.calls.serialization import pack_error, unpack
from raykeep.diagnose import log_verdict
from raykeep.diagnose.errors import cause_of_exception, line_that_tells, may_pass_here
from raykeep.diagnose.log_text import passages


class Service(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/stalls":
            time.sleep(0.3)
        elif self.path != "/hangs-up":
            self.send_error(int(self.path[1:]))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url_of():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        ports = {True: deaf.getsockname()[1], False: server.server_port}
        yield lambda how: f"http://127.0.0.1:{ports[how == 'refuses']}/{how}"
        server.shutdown()


def with_aiohttp(url, seconds):
    async def get():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds)) as session:
            await session.get(url, raise_for_status=True)

    asyncio.run(get())


def with_requests(url, seconds):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=seconds).raise_for_status()


def with_httpx(url, seconds):
    httpx.get(url, timeout=seconds, trust_env=False, verify=False).raise_for_status()


def with_urllib(url, seconds):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=seconds)


def raised_by(function, *args):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        function(*args)
    return raised.value


def wrapped(error):
    def wrap():
        raise RuntimeError("the judge failed") from error

    return raised_by(wrap)


def from_an_actor(error):
    return unpack(pack_error("score", error)).as_instanceof_cause()


def in_a_log(*texts):
    events = log_verdict.events_of(passages(io.BytesIO("".join(texts).encode()), "", []))
    return log_verdict.explain({"": events})


def printed(error):
    """As Python prints it when it ends a program."""
    top = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()\n'
    *earlier, last = "".join(traceback.format_exception(error)).split(top.splitlines()[0] + "\n")
    return (top.splitlines()[0] + "\n").join(earlier) + top + last


@pytest.mark.parametrize("client", [with_aiohttp, with_httpx, with_requests, with_urllib])
@pytest.mark.parametrize("how", ["refuses", "hangs-up", "stalls", "503", "429", "400", "401"])
def test_a_silent_service_is_told_from_a_wrong_request_however_it_arrives(url_of, client, how):
    error = raised_by(client, url_of(how), 0.05 if how == "stalls" else 30)
    cause = "exception" if how in ("400", "401") else "service"
    forms = error, wrapped(error), from_an_actor(error), from_an_actor(wrapped(error))
    forms += (wrapped(from_an_actor(error)),)
    assert [*map(cause_of_exception, forms)] == [cause] * len(forms)
    assert [in_a_log(printed(each)).cause for each in forms[:2]] == [cause] * 2
    may_pass = cause if cause == "service" else None
    assert {*map(may_pass_here, forms)} == {may_pass}
    assert [may_pass_here(each, own_only=True) for each in forms[1:3]] == [may_pass, None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("openai.APIConnectionError: Connection error.", "service"),
        ("openai.APITimeoutError: Request timed out.", "service"),
        ("openai.InternalServerError: upstream is restarting", "service"),
        ("openai.RateLimitError: Error code: 429 - {'error': 'slow down'}", "service"),
        ("openai.BadRequestError: Error code: 400 - {'error': 'too long'}", "exception"),
        ("ValueError: the answer was 'ConnectionError: 503'", "exception"),
    ],
)
def test_an_error_is_known_by_its_class(line, cause):
    top = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()\n'
    assert in_a_log(top, line).cause == cause


class JudgeIsDown(requests.ConnectionError):
    pass


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (JudgeIsDown("no judge"), "service"),
        (TimeoutError("sympy took too long"), "exception"),
        (GetTimeoutError("Get timed out"), "exception"),
        (BrokenPipeError(32, "Broken pipe"), "exception"),
    ],
)
def test_only_a_clients_error_is_of_a_service(error, cause):
    assert cause_of_exception(error) == cause


def test_the_loss_of_another_actor_is_not_tried_again():
    lost = ActorLost(
        "judge", "gpu_oom", "RuntimeError: CUDA out of memory. Tried to allocate 2 GiB"
    )
    assert (cause_of_exception(lost), may_pass_here(wrapped(lost))) == ("gpu_oom", None)


def test_the_line_that_tells_is_found_inside_any_wrapping():
    oom = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    oom.__traceback__ = wrapped(None).__traceback__
    error = wrapped(from_an_actor(wrapped(oom)))
    assert cause_of_exception(error) == "gpu_oom"
    assert line_that_tells(error) == f"RuntimeError: {oom}"


@pytest.mark.parametrize(
    ("message", "cause"),
    [("terminal groups with no materializable trajectories.", "service"), ("a bug", "exception")],
)
def test_a_logged_error_explains_only_an_end_that_follows_from_it(url_of, message, cause):
    swallowed = traceback.format_exception(raised_by(with_urllib, url_of("503"), 30))
    fatal = printed(wrapped(None)).replace("the judge failed", message)
    assert in_a_log("step 3\n", *swallowed, fatal).cause == cause
