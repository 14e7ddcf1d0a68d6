"""GET /ui: the status page. It is served without a key and holds no data; its script asks the admin routes."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

_STYLES = "base.css", "overview.css", "waterfall.css", "writes.css", "inbox.css"
_SCRIPTS = (
    "dom.js",
    "gateway.js",
    "overview.js",
    "waterfall.js",
    "batch.js",
    "keys.js",
    "trail.js",
    "inbox.js",
    "main.js",
)
"""They become one module, so each sees what those before it declare."""

router = APIRouter(include_in_schema=False)


@router.get("/ui")
async def show_page() -> HTMLResponse:
    page, policy = _page()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
    return HTMLResponse(page, headers=headers)


@cache
def _page() -> tuple[str, str]:
    style, script = _source(*_STYLES), _source(*_SCRIPTS)
    policy = (
        f"default-src 'none'; style-src {_hashed(style)}; script-src {_hashed(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return Template(_source("page.html")).substitute(style=style, script=script), policy


def _source(*names: str) -> str:
    return "\n".join((files(__name__) / name).read_text("utf-8") for name in names)


def _hashed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
