"""Ways in which servers bend the formats, beyond those in `quirks/`."""

import pytest

from callgate.formats import FORMATS
from tests.formats.providers import chunk, entry, stream
from tests.formats.samples import read_events

A, B = {"a": 1}, {"b": 2}
FINISH = chunk(finish="tool_calls")
USAGE = {"choices": [], "usage": {"total_tokens": 9}}

CHAT = {
    "negative index": ([entry(-1, "x", "f", A), entry(0, "y", "g", B)], [("f", A), ("g", B)]),
    "interleaved": (
        [entry(0, "x", "f", '{"a"'), entry(1, "y", "g", '{"b"'), entry(1, arguments=":2}"), entry(0, arguments=":1}")],
        [("f", A), ("g", B)],
    ),
    "id changes": ([entry(0, "x", "f", '{"a"'), entry(0, "y", arguments=":1}")], [("f", A)]),
    "name after arguments": ([entry(0, "x", arguments=A), entry(0, name="f")], [("f", A)]),
    "fragments like snapshots": (
        [entry(0, "x", "f", '{"a":'), *(entry(0, arguments=text) for text in ('{"a":', '{"a":1}', "}", "}"))],
        [("f", {"a": {"a": A}})],
    ),
    "braces in strings": (
        [entry(0, "x", "f", '{"a":"}{\\'), entry(0, arguments='"}'), entry(0, arguments='"}')],
        [("f", {"a": '}{"}'})],
    ),
    "a surrogate pair split": (
        [entry(0, "x", "f", '{"a":"\ud83d'), entry(0, arguments='\ude00"}')],
        [("f", {"a": "😀"})],
    ),
    "one name twice, no id or index": (
        [entry(name="f", arguments=A), entry(name="f", arguments=B)],
        [("f", A), ("f", B)],
    ),
    "two names, no id, one index": ([entry(0, "", "f", "{}"), entry(0, "", "g", "{}")], [("f", {}), ("g", {})]),
    "name restated after a placeholder": ([entry(0, None, "f", "{}"), entry(0, None, "f", A)], [("f", A)]),
}


@pytest.mark.parametrize(("entries", "expected"), CHAT.values(), ids=CHAT)
def test_chat_entries_give_the_same_calls_however_they_are_grouped(entries, expected):
    assert read_events("openai-chat", *map(chunk, entries), FINISH).run == expected
    assert read_events("openai-chat", chunk(*entries), FINISH).run == expected
    assert read_events("openai-chat", *(it for one in entries for it in (chunk(one), FINISH))).run == expected


@pytest.mark.parametrize(
    ("ending", "refusal"),
    [([FINISH], None), ([USAGE], None), ([], "cancelled"), ([chunk(finish="length"), USAGE], "cancelled")],
)
def test_chat_call_without_arguments_needs_a_normal_end(ending, refusal):
    reading = read_events("openai-chat", chunk(entry(0, "x", "f", "")), *ending)
    assert (reading.refusals, reading.early) == ([refusal], [])


def test_chat_finish_or_usage_on_every_chunk_marks_no_end():
    for filler in (FINISH, USAGE):
        reading = read_events("openai-chat", chunk(content="Hm"), filler, chunk(entry(0, "x", "f", "")), filler)
        assert reading.refusals == ["cancelled"]


def test_responses_items_may_interleave_and_change_their_ids():
    events = stream("openai-responses", ("x", "f", A), ("y", "g", B))
    start, first, second, last = events[:5], events[5:10], events[10:15], events[15]
    mixed = [event for pair in zip(first, second, strict=True) for event in pair]
    for number, event in enumerate(mixed):
        event |= {"item": event["item"] | {"id": f"i{number}"}} if "item" in event else {"item_id": f"i{number}"}
    reading = read_events("openai-responses", *start, *mixed, last)
    assert reading.run == [("f", A), ("g", B)]
    assert reading.early == reading.calls


def test_responses_call_that_is_cut_is_not_run_whatever_its_status():
    item = {"type": "function_call", "call_id": "x", "name": "f", "arguments": '{"a":12'}
    done = {"type": "response.output_item.done", "output_index": 0, "item": item}
    completed = {"type": "response.completed", "response": {"status": "completed", "output": [item]}}
    assert read_events("openai-responses", done, completed).refusals == ["cancelled"]


@pytest.mark.parametrize("format", ["anthropic", "bedrock"])
def test_a_stopped_block_proves_nothing(format):
    events = stream(format, ("x", "f", {"amount": 1200}))
    last_fragment = max(at for at, event in enumerate(events) if "1200}" in str(event))
    assert read_events(format, *events[:last_fragment], *events[last_fragment + 1 :]).refusals == ["cancelled"]
    assert read_events(format, *events[:last_fragment]).refusals == ["cancelled"]


@pytest.mark.parametrize("format", FORMATS)
def test_calls_that_share_an_id_both_run_under_ids_of_their_own(format):
    events = stream(format, ("x", "f", A), ("x", "f", A))
    reading = read_events(format, *events)
    assert reading.run == [("f", A), ("f", A)]
    first, second = (call.id for call in reading.calls)
    assert first == "x" != second
    assert second == read_events(format, *events, early=False).calls[1].id
    assert str(reading.summary()["messages"]).count(second) == (0 if format == "gemini" else 2)


def gemini(**call):
    return {"candidates": [{"content": {"role": "model", "parts": [{"functionCall": call}]}}]}


def partial(*entries):
    opening, values = (
        gemini(name="f", willContinue=True),
        [gemini(partialArgs=[it], willContinue=True) for it in entries],
    )
    return read_events("gemini", opening, *values, gemini())


def test_gemini_partial_values_of_every_kind_find_their_place():
    reading = partial(
        {"jsonPath": "$.text", "stringValue": "ab", "willContinue": True},
        {"jsonPath": "$.text", "stringValue": "c"},
        {"jsonPath": "$['a.b'][0]", "numberValue": 0.0},
        {"jsonPath": '$["a.b"][1].on', "boolValue": False},
        {"jsonPath": "$.empty", "stringValue": ""},
        {"jsonPath": "$.none", "nullValue": None},
        {"jsonPath": "$.ничего", "nullValue": "NULL_VALUE"},
    )
    assert reading.run == [("f", {"text": "abc", "a.b": [0, {"on": False}], "empty": "", "none": None, "ничего": None})]


@pytest.mark.parametrize("path", ["$.list[999999999]", "$", "text", "$[0]", "$" + ".a" * 500])
def test_gemini_path_that_leads_nowhere_fails_only_its_call(path):
    assert partial({"jsonPath": path, "numberValue": 1}).refusals == ["schema"]


def test_gemini_as_its_sdk_dumps_it_keeps_the_names_of_arguments():
    part = {"function_call": {"id": None, "name": "f", "args": {"snake_case": None}}, "thought_signature": "c2ln"}
    reading = read_events("gemini", {"candidates": [{"content": {"parts": [part]}, "finish_reason": "STOP"}]})
    call = {"name": "f", "args": {"snake_case": None}}
    assert reading.summary()["messages"][0]["parts"] == [{"functionCall": call, "thoughtSignature": "c2ln"}]
