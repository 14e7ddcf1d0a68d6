"""Masking the credentials that a tool was sent in whatever it sends back, before anything stores, logs or shows it."""

import html
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import unquote, unquote_plus

from callgate.backends.values import write_json
from callgate.model import Outcome, Progress
from callgate.redaction import MASK, Redaction

_MAX_JSON_LAYERS = 4  # JSON is often quoted inside JSON
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])++')
_HTML_REFERENCE = re.compile(r"&#?\w{1,8};")
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9]+")


class CredentialMask:
    """Replaces a user's credentials, or an OAuth token, by `[redacted]`: plain, or escaped for a URL, JSON or HTML."""

    def __init__(self, credentials: Iterable[str], min_chars: int = 8) -> None:
        """A value of under `min_chars` stays in results: it may be there by chance, and masking would damage them."""
        whole = {value.strip() for value in credentials}
        self._values = whole | {value.rpartition(" ")[2] for value in whole}  # also without a scheme such as `Bearer`
        self._long_values = sorted((it for it in self._values if len(it) >= min_chars), key=len, reverse=True)

    def outcome(self, outcome: Outcome) -> Outcome:
        error, job, content = outcome.error, outcome.job, outcome.content and self._json(outcome.content)
        if error and (message := self._message(error.message)) != error.message:
            error, content = replace(error, message=message), None  # an MCP tool's content blocks repeat its message
        if job:
            job = replace(job, handle=self._handle(job.handle), message=job.message and self._message(job.message))
        return replace(outcome, result=self._json(outcome.result), error=error, content=content, job=job)

    def reporting_to(self, report: Callable[[Progress], None]) -> Callable[[Progress], None]:
        if not self._values:
            return report
        return lambda it: report(it._replace(message=it.message and self._message(it.message)))

    def _message(self, message: str) -> str:
        """A message is only read, so short values and parts of long ones are masked in it too."""
        text = _masked(self._long_values, message).encode(errors="replace").decode()
        return str(Redaction(True, {"values": list(self._values)}).scrub(text))

    def _handle(self, handle: str) -> str:
        """A status URL without the parameters that repeat a credential. Each poll sends its own, as a header."""
        path, _, query = handle.partition("?")
        kept = [field for field in query.split("&") if _masked(self._long_values, field) == field]
        return f"{_masked(self._long_values, path)}?{'&'.join(kept)}".removesuffix("?")

    def _json(self, data: bytes) -> bytes:
        """Nearly every result is cleared by one search for each value."""
        suspects = {value: part for value in self._long_values if (part := _unescaped_part(value)) in data}
        return _JSON_STRING.sub(partial(_masked_string, suspects), data) if suspects else data


def _unescaped_part(value: str) -> bytes:
    """The longest part that no encoder changes."""
    parts: list[str] = _NEVER_ESCAPED.findall(value)
    return max(parts, key=len, default="").encode()


def _masked_string(suspects: Mapping[str, bytes], literal: re.Match[bytes]) -> bytes:
    if not (values := [value for value, part in suspects.items() if part in literal[0]]):
        return literal[0]
    text = json.loads(literal[0])
    return literal[0] if (masked := _masked(values, text)) == text else write_json(masked)


def _masked(values: Sequence[str], text: str) -> str:
    """Encoders differ in what they escape, so the text is decoded, and left so if that has shown a value."""
    unescaped = text
    for _ in range(_MAX_JSON_LAYERS):
        for decode in (str, unquote, unquote_plus, _unescape_html):
            decoded = decode(unescaped)
            for value in values:
                if value in decoded:
                    text = unescaped = decoded = decoded.replace(value, MASK)
        if "\\" not in unescaped:
            break
        unescaped = _JSON_ESCAPES.sub(lambda escapes: str(json.loads(f'"{escapes[0]}"')), unescaped)
    return text


def _unescape_html(text: str) -> str:
    """One short reference at a time, since `html.unescape` raises for a number with thousands of digits."""
    return _HTML_REFERENCE.sub(lambda reference: html.unescape(reference[0]), text)
