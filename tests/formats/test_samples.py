"""Every labelled turn, as it is and bent: chunked anywhere, cut anywhere, and with values of the wrong type."""

import codecs
import json
import random
from itertools import pairwise

import pytest

from callgate import jsonio
from callgate.formats import FORMATS, WrongShape
from tests.formats.samples import every_sample, read, read_events


@every_sample
@pytest.mark.parametrize("early", [False, True], ids=["waiting", "early"])
def test_gives_its_expected_calls(sample, early):
    reading, expected = sample.read(early=early), sample.expected
    summary = reading.summary()
    if early and expected.get("early_start_hazard"):
        assert summary["error"]["kind"] == "call_changed"
        return

    assert reading.run == [(call["name"], call["arguments"]) for call in expected["calls"]]
    assert reading.refusals.count("cancelled") == len(expected["incomplete"])
    assert reading.refusals.count("schema") == len(expected.get("invalid", []))
    assert len(summary["unhandled"]) == len(expected.get("other_client", []))
    ids = [call.id for call in reading.calls]
    assert len(set(ids)) == len(ids)
    assert {call["id"] for call in expected["calls"]} - {None} <= set(ids)


@every_sample
def test_any_chunking_gives_the_same_turn(sample):
    whole, size, chance = sample.read(), len(sample.body), random.Random(1)
    cuttings = [sorted(chance.choices(range(size), k=count)) for count in (1, 10, 300)]
    for cuts in [*cuttings, range(min(size, 3000))]:
        reading = sample.read([sample.body[start:end] for start, end in pairwise([0, *cuts, size])])
        assert (reading.calls, reading.early, reading.summary()) == (whole.calls, whole.early, whole.summary())


@every_sample
def test_no_prefix_runs_a_call_with_other_arguments(sample):
    if sample.expected.get("early_start_hazard"):
        pytest.skip("its server adds to arguments that had closed")
    final, chance = sample.read().run, random.Random(2)
    line_ends = [at + 1 for at, byte in enumerate(sample.body) if byte == ord("\n")]
    ends = line_ends[-40:] + chance.sample(line_ends, min(10, len(line_ends)))
    for end in ends + chance.sample(range(len(sample.body)), 10):
        for call in sample.read([sample.body[:end]], lenient=True).run:
            assert call in final, f"after {end} bytes"


@every_sample
def test_a_byte_order_mark_and_other_line_ends_change_nothing(sample):
    for line_end in (b"\r\n", b"\r"):
        body = codecs.BOM_UTF8 + line_end.join(sample.body.splitlines())
        assert sample.read([body[:1], body[1:]]).summary() == sample.read().summary()


@every_sample
def test_an_array_of_its_events_gives_the_same_calls(sample):
    body = json.dumps(sample.events(), indent=1, ensure_ascii=False).encode()
    chunks = [body[at : at + 37] for at in range(0, len(body), 37)]
    assert read(sample.format, chunks, "application/json").run == sample.read().run


@every_sample
def test_another_format_refuses_it_and_names_the_right_one(sample):
    for other in FORMATS.keys() - {sample.format}:
        with pytest.raises(WrongShape, match=f"not {other}, but looks like {sample.format}"):
            read(other, [sample.body], sample.content_type)


@every_sample
def test_a_value_of_the_wrong_type_still_leaves_every_call_answerable(sample):
    chance = random.Random(3)
    odd = [None, True, 7, -1, 1e999, "", "x", "\ud83d", [], ["x"], [{}], [[1]], {}, {"type": {}}, {"x": None}]
    events = sample.events()
    places = list(_places(events := events[:12] + events[12:][-12:]))
    for parent, key in chance.sample(places, min(40, len(places))):
        before, parent[key] = parent[key], chance.choice(odd)
        reading = read_events(sample.format, *events, lenient=True)
        assert [call.index for call in reading.calls] == list(range(len(reading.calls)))
        assert "messages" in jsonio.loads(jsonio.dumps(reading.summary()))
        parent[key] = before


def _places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from _places(child)
