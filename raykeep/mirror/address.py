"""Checks where a mirror is to be, without reaching it."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

from raykeep.errors import RaykeepError
from raykeep.redaction.hiding import redact, without_credentials

_SCHEMES = "s3", "gs", "gcs"


@dataclass(frozen=True, repr=False)
class Address:
    """A URI, which may hold credentials, or else the absolute path of a folder."""

    uri: str

    @classmethod
    def of(cls, given: object, run_folder: Path) -> "Address":
        text = os.fspath(given).strip() if isinstance(given, str | os.PathLike) else ""
        if not text:
            raise RaykeepError(f"the mirror must be a URI or a folder, not {given!r}")
        if find_spec("pyarrow") is None:
            raise RaykeepError("a mirror needs pyarrow: pip install pyarrow")
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://"))
        if found := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/+", text):
            scheme, rest = found[1].lower(), text[found.end() :]
            address = cls(f"{scheme}://{rest}")
            if scheme not in _SCHEMES or not address.shown.partition("://")[2].partition("?")[0]:
                raise RaykeepError(
                    f"the mirror {address.shown} must be s3://BUCKET/PATH, gs://BUCKET/PATH or a "
                    "folder"
                )
            return address
        path = Path(text).expanduser().resolve()
        if path.is_relative_to(run_folder) or run_folder.is_relative_to(path):
            raise RaykeepError(f"the mirror {path} must lie apart from the run folder {run_folder}")
        return cls(str(path))

    @property
    def is_local(self) -> bool:
        return self.uri.startswith("/")

    @property
    def shown(self) -> str:
        """Without credentials or options, so that it may be stored."""
        return self.uri if self.is_local else without_credentials(self.uri).partition("?")[0]

    def __repr__(self) -> str:
        return self.shown

    def explain(self, error: BaseException) -> str:
        """Put an error into one line, without the credentials that a store may have echoed."""
        text = " ".join(str(error).split()) or type(error).__name__
        own = re.match(r"\w+://([^/:@]+):([^@]*)@", self.uri)
        known = [v for name, v in os.environ.items() if re.search("AWS_.*(KEY|TOKEN)", name)]
        for each in (*known, *(own.groups() if own else ())):
            for spelling in {each, unquote(each)} if len(each) > 3 else ():
                text = text.replace(spelling, "[hidden]")
        return str(redact(without_credentials(text)))[:500]
