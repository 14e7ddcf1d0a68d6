"""What a backend's response means for the call. No I/O.

A whole response with a 2xx status is always a success. Its content type only decides the form of the result.
"""

import contextlib
import re
from email.message import Message
from functools import lru_cache

from callgate.backends.base import Attempt, failure
from callgate.backends.http.messages import Request, Response
from callgate.backends.http.statuses import status_error
from callgate.backends.values import file_outcome, read_json, write_json
from callgate.model import Kind, Outcome

_UNLABELLED = "application/octet-stream"
_TEXT = re.compile(r"text/.*|.*[/+-](xml|yaml|csv|ndjson|jsonl|json-seq|javascript|graphql|sql|toml|urlencoded)")
_FILE = re.compile(r"(image|audio|video|font)/.*|application/pdf|.*protobuf|.*[/+-](zip|gzip|msgpack|cbor)")


def outcome_of(request: Request, response: Response, attempt: Attempt) -> Outcome:
    status, headers = response.status, response.headers
    media_type, charset = _parse_content_type(headers.get("content-type", ""))
    if 200 <= status < 300:
        return _success(response.body, media_type, charset) if response.body else Outcome()
    if status in request.answering_redirects:
        return Outcome(write_json({"status": status, "location": headers.get("location")}))
    return Outcome(error=status_error(status, attempt, _decode(response.body, charset), headers.get("retry-after")))


def unreadable(error: Exception) -> Outcome:
    """For a response that breaks HTTP or its own compression, so that there is no whole body to read."""
    message = "The backend's answer is unreadable: it is not valid HTTP, or cannot be decompressed."
    return failure(Kind.INTERNAL, message, may_have_run=True, cause=type(error).__name__)


def _success(body: bytes, media_type: str, charset: str | None) -> Outcome:
    if media_type.endswith(("/json", "+json")):
        with contextlib.suppress(ValueError):  # such as a bare `OK`, which is then text
            return Outcome(read_json(_decode(body, charset).encode() if charset else body))
    elif not _is_text(body, media_type, charset):
        return file_outcome(body, media_type)
    return Outcome(write_json(_decode(body, charset)))


def _is_text(body: bytes, media_type: str, charset: str | None) -> bool:
    """A type that does not tell, such as application/octet-stream, leaves it to the bytes."""
    if _TEXT.fullmatch(media_type):
        return True
    if _FILE.fullmatch(media_type):
        return False
    try:
        return "\0" not in body.decode(charset or "utf-8")
    except (LookupError, ValueError):
        return False


def _decode(body: bytes, charset: str | None) -> str:
    try:
        return body.decode(charset or "utf-8-sig", "replace")
    except (LookupError, ValueError):  # no such charset
        return body.decode("utf-8-sig", "replace")


@lru_cache(maxsize=256)
def _parse_content_type(header: str) -> tuple[str, str | None]:
    """The media type, and the charset unless it is UTF-8."""
    message = Message()
    message["Content-Type"] = header if "/" in header else _UNLABELLED
    charset = message.get_content_charset()
    return message.get_content_type(), None if charset == "utf-8" else charset
