"""What a backend's response means for the call. No I/O."""

from email.message import Message
from functools import lru_cache

from callgate import jsonio
from callgate.backends.base import Attempt, failure
from callgate.backends.http.messages import Request, Response
from callgate.backends.http.statuses import status_error
from callgate.model import Kind, Outcome


def outcome_of(request: Request, response: Response, attempt: Attempt) -> Outcome:
    media_type, charset = _parse_content_type(response.headers.get("content-type", ""))
    if not 200 <= response.status < 300:
        try:
            words = response.body.decode(charset or "utf-8", "replace")
        except (LookupError, ValueError):
            words = ""  # the status has already said what happened
        return Outcome(error=status_error(response.status, attempt, words, response.headers.get("retry-after")))
    if not (data := response.body):
        return Outcome()
    try:
        if not media_type.endswith(("/json", "+json")):
            return Outcome(jsonio.dumps(data.decode(charset or "utf-8-sig")))
        return Outcome(jsonio.compact(data.decode(charset).encode() if charset else data))
    except (ValueError, LookupError) as error:
        return unreadable(error)


def unreadable(error: Exception) -> Outcome:
    message = "The backend's answer is unreadable: it is not the JSON or text that it claims to be."
    return failure(Kind.INTERNAL, message, may_have_run=True, cause=type(error).__name__)


@lru_cache(maxsize=256)
def _parse_content_type(header: str) -> tuple[str, str | None]:
    message = Message()
    message["Content-Type"] = header
    return message.get_content_type(), message.get_content_charset()
