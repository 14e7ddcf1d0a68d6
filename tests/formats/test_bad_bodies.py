import json

import pytest

from callgate.formats import NotJson, TooLarge, WrongShape
from tests.formats.providers import chunk, entry, stream
from tests.formats.samples import read, read_events, read_whole

MESSAGE = {"role": "assistant", "tool_calls": [entry(None, "x", "f", {"a": 1})]}


@pytest.mark.parametrize(
    ("body", "fault", "words"),
    [
        (b"", NotJson, "it is not JSON"),
        (b'data: {"choices":[]}\n\n', NotJson, "needs the Content-Type text/event-stream"),
        (b'{"choices":"\xff"}', NotJson, "can't decode byte 0xff"),
        (b'{"a":' * 100_000, NotJson, "nested too deeply"),
        (b'[{"choices":[]}', NotJson, "array of events is not closed"),
        (b'[{"choices":[]} {}]', NotJson, "Event 2 .* expected `,` or `]`"),
        (b"[1]", WrongShape, "must be a JSON object"),
        (b"[]", WrongShape, "holds no openai-chat"),
        (b'{"calls":[]}', WrongShape, "holds no openai-chat"),
        (b'{"choices":[{"message":{"tool_calls":"f"}}]}', WrongShape, "`tool_calls` must be an array"),
        (b'{"error":{"message":"Bad key"}}', WrongShape, "no openai-chat response but an error.*Bad key"),
        (json.dumps([MESSAGE, MESSAGE]).encode(), WrongShape, "a turn is one response"),
    ],
    ids=lambda value: value[:20] if isinstance(value, bytes | str) else "",
)
def test_the_refusal_names_the_cause(body, fault, words):
    with pytest.raises(fault, match=words):
        read("openai-chat", [body], "application/json")


def test_each_limit_is_named():
    with pytest.raises(TooLarge, match="max_body_bytes"):
        read_whole("openai-chat", MESSAGE, max_body_bytes=50)
    with pytest.raises(TooLarge, match="max_stream_bytes"):
        read_whole("openai-chat", [MESSAGE], max_stream_bytes=50)
    with pytest.raises(TooLarge, match="max_calls"):
        read_events("gemini", *stream("gemini", *[("x", "f", {})] * 3), max_calls=2)
    assert read_events("openai-chat", MESSAGE, max_body_bytes=50).run == [("f", {"a": 1})]


@pytest.mark.parametrize(
    "text",
    [
        "[1]",
        "7",
        "nonsense",
        '{"a":1e999}',
        '{"a":NaN}',
        '{"a":1,"a":2}',
        '{"a":"\\ud83d"}',
        '{"a":' * 300 + "1" + "}" * 300,
    ],
    ids=lambda text: text[:20],
)
def test_bad_arguments_fail_only_their_call(text):
    reading = read_events("openai-chat", chunk(entry(0, "x", "f", text), entry(1, "y", "f", {"n": 2**70})))
    assert reading.refusals == ["schema", None]
    assert reading.run == [("f", {"n": 2**70})]


@pytest.mark.parametrize(
    ("format", "ending"),
    [
        ("openai-chat", {"error": {"message": "Overloaded"}}),
        ("openai-chat", chunk(finish="content_filter")),
        ("openai-chat", chunk(refusal="No.")),
        ("openai-responses", {"type": "error", "message": "Overloaded"}),
        ("openai-responses", {"type": "response.failed", "response": {"error": {"message": "Overloaded"}}}),
        ("anthropic", {"type": "error", "error": {"message": "Overloaded"}}),
        ("anthropic", {"type": "message_delta", "delta": {"stop_reason": "refusal"}}),
        ("gemini", {"error": {"message": "Overloaded"}}),
        ("gemini", {"candidates": [{"finishReason": "SAFETY"}]}),
        ("bedrock", {"modelStreamErrorException": {"message": "Overloaded"}}),
        ("bedrock", {"messageStop": {"stopReason": "guardrail_intervened"}}),
    ],
)
def test_a_providers_error_or_refusal_cancels_a_whole_call_that_was_waiting(format, ending):
    reading = read_events(format, *stream(format, ("x", "f", {"a": 1}))[:-1], ending, early=False)
    assert reading.refusals == ["cancelled"]
    error = {"kind": "provider_error", "message": "The provider reported: Overloaded"}
    assert reading.summary().get("error") == (error if "Overloaded" in str(ending) else None)


def test_a_stream_that_ends_inside_an_event_has_broken_off():
    body = json.dumps(chunk(entry(0, "x", "f", {"a": 1}))).encode() + b'\n{"choi'
    reading = read("openai-chat", [body], early=False)
    assert (reading.refusals, reading.summary()["error"]["kind"]) == (["cancelled"], "broken_stream")


@pytest.mark.parametrize(
    ("ending", "kind", "words"),
    [
        (b'{\n  "error": {\n    "code": 503,\n    "message": "Busy"\n  }\n}\n', "provider_error", "reported: Busy"),
        (b'error: {"code":500,"message":"Busy"}\n\n', "provider_error", "reported: Busy"),
        (b"event: error\ndata: Busy\n\n", "provider_error", "reported: Busy"),
        (b"event: error\n\n", "provider_error", "reported"),
        (b'data: {"choices":[{"delta":{},"error":{"message":"Busy"}}]}\n\n', "provider_error", "reported: Busy"),
        (b"<html>502 Bad Gateway</html>\n\n", "broken_stream", "Event 2 of the body cannot be read"),
    ],
)
def test_an_error_in_a_stream_is_heard_however_it_is_framed(ending, kind, words):
    body = b"data: %b\n\n" % json.dumps(chunk(entry(0, "x", "f", {"a": 1}))).encode()
    reading = read("openai-chat", [body, ending], "text/event-stream", early=False, lenient=True)
    error = reading.summary()["error"]
    assert (reading.refusals, error["kind"]) == (["cancelled"], kind)
    assert words in error["message"]


@pytest.mark.parametrize("before", [b"", b": hello\nid: 1\nretry: 5\nx-trace: 7\n\n data: "])
def test_a_stream_may_hold_other_fields_or_be_one_bare_response(before):
    assert read("openai-chat", [before, json.dumps(MESSAGE).encode()], "text/event-stream").run == [("f", {"a": 1})]


def test_a_chat_message_with_a_legacy_call_is_no_anthropic_turn():
    with pytest.raises(WrongShape, match="looks like openai-chat"):
        read_whole("anthropic", {"role": "assistant", "content": "", "function_call": {"name": "f"}})
