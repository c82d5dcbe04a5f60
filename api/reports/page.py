"""An explanation as one self-contained web page. Its script builds the page from the embedded data."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

import msgspec

from trivium.reports import text
from trivium.reports.explanation import Explanation
from trivium.reports.wording import printable


def render(explanation: Explanation, title: str) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    data = json.dumps(msgspec.json.decode(msgspec.json.encode(explanation)), separators=(",", ":"))
    return Template(_asset("page.html")).substitute(
        # The browser itself then refuses the network, and any script but this one.
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        title=html.escape(printable(title)),
        headline=html.escape(printable(text.headline(explanation))),
        style=style,
        script=script,
        # Only `<` can end a script element, or open a comment within one.
        data=data.replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return resources.files("trivium.reports").joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
