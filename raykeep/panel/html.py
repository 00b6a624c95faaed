"""Builds the page as one file, and adds the tab to Ray's own page."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from typing import Any

_SCRIPTS = "dom.js", "words.js", "charts.js", "sections.js", "main.js"


def _asset(name: str) -> str:
    return files(__package__).joinpath("page").joinpath(name).read_text(encoding="utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@cache
def _frame() -> tuple[str, str]:
    """Return the page's text before its data, and after."""
    licence = f"/* uPlot\n{_asset('vendor/uPlot.LICENSE')}*/\n"
    ours = "\n".join(map(_asset, _SCRIPTS))
    script = (
        f'{licence}{_asset("vendor/uPlot.iife.min.js")}\n(() => {{\n"use strict";\n{ours}}})();'
    )
    style = _asset("vendor/uPlot.min.css") + _asset("panel.css")
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; "
        "connect-src 'self'; font-src 'self' data:; img-src data:; base-uri 'none'; "
        "form-action 'none'"
    )
    before, after = _asset("panel.html").split("{data}")
    before = before.replace("{policy}", policy).replace("{style}", style)
    return before, after.replace("{script}", script)


def page(view: dict[str, Any] | None = None) -> str:
    """Return the page. Without a `view` built in, it keeps asking its server for one."""
    before, after = _frame()
    return before + json.dumps(view, separators=(",", ":")).replace("<", "\\u003c") + after


def with_tab(index: bytes) -> bytes:
    """Return Ray's page with the tab's script, or unchanged if it is not as expected."""
    return index.replace(b"</body>", f"<script>{_asset('tab.js')}</script></body>".encode(), 1)
