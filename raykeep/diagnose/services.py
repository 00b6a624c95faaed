"""Recognises the traceback of a client whose service has stopped answering.

It reads text, since a log has nothing else, and most HTTP clients' errors do not survive the
pickling between two processes. An answer that blames the request, such as 400 or 401, is none.
"""

import re
from dataclasses import dataclass

_STATUS = r"(?:408|429|5\d\d)\b"
_NO_ANSWER = re.compile(
    r"(?:[\w.]+\.)?(?:API)?Connection(?:Refused)?Error(?::|$)"
    r"|(?:requests|urllib3|httpx|httpcore|aiohttp|openai|anthropic|http\.client)\.(?:\w+\.)*"
    r"(?:\w*(?:Timeout|Connect|Disconnected|Retry)\w*|(?:Remote)?ProtocolError|(?:Read|Write)Error"
    r"|ChunkedEncodingError|IncompleteRead|ClientOSError|ClientPayloadError)(?::|$)"
    r"|socket\.(?:gaierror|timeout)(?::|$)"
    r"|urllib\.error\.URLError: <urlopen error (?:\[Errno (?:-\d|1\d\d)\]|.*timed out)"
    rf"|[\w.]*(?:HTTP\w*|Response)Error: (?:HTTP Error |\w+ error ')?{_STATUS}"
    rf"|[\w.]*Error: Error code: {_STATUS}"
    r"|(?:openai|anthropic)\.(?:RateLimit|InternalServer)Error(?::|$)"
    r"|status = StatusCode\.(?:UNAVAILABLE|DEADLINE_EXCEEDED)$"
)
# Outside a client, these may be of anything, such as the death of one of the job's own processes.
_VAGUE = re.compile(
    r"(?:asyncio\.[\w.]*)?(?:Timeout|ConnectionReset|ConnectionAborted)Error(?::|$)"
)
_FRAME = re.compile(r'File "([^"]*)", line \d')
_OF_A_CLIENT = re.compile(r"/(?:aiohttp|httpx|httpcore|urllib3?|http)/|/socket\.py$")


@dataclass
class ServiceSigns:
    """What one chain of tracebacks has shown so far."""

    error: str | None = None  # the last line that tells of a service, which names the most
    _has_passed_a_client: bool = False

    def read(self, text: str) -> None:
        """Take a line that has lost its indentation and its prefixes."""
        if frame := _FRAME.match(text):
            self._has_passed_a_client |= bool(_OF_A_CLIENT.search(frame[1]))
        elif _NO_ANSWER.match(text) or (self._has_passed_a_client and _VAGUE.match(text)):
            self.error = text


def service_error_in(traceback: str) -> str | None:
    """Return the line of a traceback which says that a service has stopped answering."""
    signs = ServiceSigns()
    for line in traceback.splitlines():
        signs.read(line.strip(" \t|"))  # a group of exceptions has a margin
    return signs.error
