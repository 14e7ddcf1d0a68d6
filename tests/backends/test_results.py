"""An answer with a 2xx status is a success, whatever its body is."""

import base64
import json

import pytest

from callgate.backends.base import Attempt
from callgate.backends.http.messages import Request, Response
from callgate.backends.http.results import outcome_of
from callgate.config.policy import Policy
from tests.support.gateways import call

JSON = "application/json"
PNG = b"\x89PNG\r\n\x1a\n\0\0"


def read(body, content_type):
    headers = {"content-type": content_type} if content_type else {}
    outcome = outcome_of(Request("POST", "/"), Response(201, headers, body), Attempt(1, Policy(), None, {}))
    assert outcome.error is None
    return outcome


@pytest.mark.parametrize(
    ("body", "content_type", "result"),
    [
        (rb'"Opening hours \ud83d"', JSON, "Opening hours \ufffd"),
        (rb'{"\uDE00": "\ud83d\ud83d\ude00 \\ud83d \\\ud83d"}', JSON, {"\ufffd": "\ufffd😀 \\ud83d \\\ufffd"}),
        (b'{"a": "caf\xe9"}', JSON, {"a": "caf\ufffd"}),
        (b'{"a": "caf\xe9"}', f"{JSON}; charset=latin-1", {"a": "café"}),
        ('{"a": "é"}'.encode("utf-16"), f"{JSON}; charset=utf-16", {"a": "é"}),
        ('{"a": "é"}'.encode(), f"{JSON}; charset=utf8mb4", {"a": "é"}),
        (rb'[NaN, -Infinity, Infinity, -1, "NaN \" NaN"]', JSON, [None, None, None, -1, 'NaN " NaN']),
        (b"NaN", JSON, None),
        (b"OK", JSON, "OK"),
        (b"Not a NaN", JSON, "Not a NaN"),
        (b'{"a": 1}\n{"a": 2}', JSON, '{"a": 1}\n{"a": 2}'),
        pytest.param(b"[" * 5000 + b"]" * 5000, JSON, "[" * 5000 + "]" * 5000, id="deep"),
        (b"caf\xe9", "text/plain; charset=utf-8", "caf\ufffd"),
        (b"caf\xe9", "application/xml", "caf\ufffd"),
        (b"+2D0-", "text/plain; charset=utf-7", "\ufffd"),
        (b"<svg/>", "image/svg+xml", "<svg/>"),
        ("東京".encode(), "application/octet-stream", "東京"),
        (b"done", None, "done"),
    ],
)
def test_a_flawed_body_is_repaired(body, content_type, result):
    outcome = read(body, content_type)
    assert (json.loads(outcome.result), outcome.content) == (result, None)


def test_a_repair_leaves_other_numbers_as_they_were_written():
    assert read(b"[1.10,\n18446744073709551617,NaN]", JSON).result == b"[1.10,18446744073709551617,null]"


@pytest.mark.parametrize("content_type", ["image/png", "Image/PNG; charset=utf-8"])
def test_an_image_is_an_image_block(content_type):
    outcome = read(PNG, content_type)
    assert json.loads(outcome.result) == {"media_type": "image/png", "bytes": len(PNG)}
    data = base64.b64encode(PNG).decode()
    assert json.loads(outcome.content) == [{"type": "image", "data": data, "mimeType": "image/png"}]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [(b"%PDF-1.4 all ASCII", "application/pdf"), (b"ID3", "audio/mpeg"), (b"a\0b", "application/x-mine"), (PNG, None)],
)
def test_any_other_file_is_a_resource_block(body, content_type):
    outcome, media_type = read(body, content_type), content_type or "application/octet-stream"
    (block,) = json.loads(outcome.content)
    assert json.loads(outcome.result) == {"media_type": media_type, "bytes": len(body)}
    assert (block["type"], block["resource"]["mimeType"]) == ("resource", media_type)
    assert base64.b64decode(block["resource"]["blob"]) == body


async def test_downloads_leave_the_breaker_closed_and_are_replayed_whole(start, backend):
    gateway = await start(backends=backend.config())
    step = {"status": 201, "body": "%PDF-1.4", "type": "application/pdf"}
    answers = [await gateway.one(call(key, "write", step) | {"idempotency_key": key}) for key in "abcdefga"]
    assert [answer["result"] for answer in answers] == [{"media_type": "application/pdf", "bytes": 8}] * 8
    assert (answers[-1]["replayed"], answers[-1]["content"]) == (True, answers[0]["content"])
