"""Making a tool's answer a result, even where it is not quite JSON.

A tool that has answered has done its work. To fail the call over a flaw in the answer would make a finished write look
uncertain, so flaws are repaired: what is not text becomes U+FFFD, and a number that JSON lacks becomes null.
"""

import base64
import hashlib
import json
import re
from typing import Any

from callgate import jsonio
from callgate.model import Outcome

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
# Whole pairs and escaped backslashes are matched only so that the search steps over them.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
# The first group takes all that lies before the next such number, strings included, so there is one match for each.
_UP_TO_NON_FINITE = re.compile(rb'((?:"(?:[^"\\]++|\\.)*+"?|[^"NI-]++|-(?!Infinity))*+)(-?Infinity|NaN)?', re.DOTALL)


def read_json(data: bytes) -> bytes:
    """JSON text in UTF-8 as strict JSON on one line. Raises ValueError if it is not JSON even when repaired."""
    try:
        return jsonio.compact(data)
    except ValueError:
        finite = _UP_TO_NON_FINITE.sub(lambda found: found[1] + b"null" if found[2] else found[1], data)
        return jsonio.compact(repair_text(finite))


def write_json(value: Any) -> bytes:
    """Plain values as strict JSON on one line. Raises ValueError only if they nest too deeply."""
    try:
        return jsonio.dumps(value)
    except ValueError:
        escaped = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
        return read_json(escaped)


def repair_text(data: bytes) -> bytes:
    """JSON text with U+FFFD in place of bytes that are not UTF-8, and of an escape for half a surrogate pair."""
    if not data.isascii():
        data = data.decode(errors="replace").encode()
    if _SURROGATE_ESCAPE.search(data):
        data = _ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)
    return data


def file_outcome(data: bytes, media_type: str) -> Outcome:
    """An answer that is not text. `result` describes it, and `content` holds it as one of MCP's blocks."""
    encoded = base64.b64encode(data).decode()
    block: dict[str, Any]
    if media_type.startswith("image/"):
        block = {"type": "image", "data": encoded, "mimeType": media_type}
    else:
        uri = f"urn:sha256:{hashlib.sha256(data).hexdigest()}"  # one is required, and the backend's URL is private
        block = {"type": "resource", "resource": {"uri": uri, "mimeType": media_type, "blob": encoded}}
    return Outcome(write_json({"media_type": media_type, "bytes": len(data)}), content=write_json([block]))
