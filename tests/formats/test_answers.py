"""The text that a model is shown of a result, and how a long one is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import callgate
from callgate.formats.answers import ImageRules, answer_of
from callgate.model import Outcome
from callgate.rendering.truncation import cut

DATA = "iVBORw0KGgoAAAANSUhEUgAAAAE="
IMAGE = {"type": "image", "mimeType": "image/png", "data": DATA}


def text(words):
    return {"type": "text", "text": words}


def blob(media_type, data=DATA):
    return {"type": "resource", "resource": {"uri": "file:///a", "mimeType": media_type, "blob": data}}


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


@pytest.mark.parametrize(
    ("result", "blocks", "shown"),
    [
        ({"file": "list.txt"}, [text("milk")], 'milk\n{"file":"list.txt"}'),
        ("a\nb", [text("a"), text("b")], "a\nb"),
        ({"a": 1}, [text('{\n  "a": 1\n}')], '{"a":1}'),
        ({"a": 1}, [text("Found."), text('{"a": 1}')], 'Found.\n{"a":1}'),
        ({"content": 'a "b"\n'}, [text('a "b"\n')], 'a "b"\n'),
        ({"result": [{"a": 1}, {"a": 2}]}, [text('{"a": 1}'), text('{"a": 2}')], '{"result":[{"a":1},{"a":2}]}'),
        ({"body": "milk", "lines": 1}, [text("milk")], '{"body":"milk","lines":1}'),
        ({"content": [IMAGE]}, [IMAGE], "[image left out: image/png]"),
        ({"png": DATA}, [IMAGE], '{"png":"[binary data left out]"}\n[image left out: image/png]'),
        ({"bytes": 20}, [blob("application/pdf")], '{"bytes":20}\n[resource left out: application/pdf]'),
        ("", [blob("text/plain; charset=utf-8", "bWlsaw==")], "milk"),
        ("", [{"type": "resource_link", "uri": f"data:;base64,{DATA}"}], "[link: data:;base64,[binary data left out]]"),
    ],
)
def test_a_turn_and_the_client_show_all_of_a_result_once_and_no_base64(result, blocks, shown):
    outcome = Outcome(compact(result).encode(), content=compact(blocks).encode())
    assert answer_of(outcome, lambda _: False).text == shown
    assert callgate.Result("a", 0, "t", result, content=blocks).text == shown


@pytest.mark.parametrize("block", [IMAGE, blob("image/png")])
def test_an_image_in_either_kind_of_block_is_passed_on_as_an_image(block):
    outcome = Outcome(compact({"content": [block]}).encode(), content=compact([block]).encode())
    answer = answer_of(outcome, ImageRules().admission())
    assert (answer.text, [image.base64 for image in answer.images]) == ("", [DATA])


def test_json_keeps_its_first_items_whole_and_the_members_after_them():
    rows = [{"id": number, "name": "ж" * 20} for number in range(50_000)]
    shown = cut(compact({"rows": rows, "next": "cursor-2"}), 5000)
    *kept, notice = json.loads(shown)["rows"]
    assert 4900 < len(shown) <= 5000
    assert (kept, json.loads(shown)["next"]) == (rows[: len(kept)], "cursor-2")
    assert notice == f"[cut: {50_000 - len(kept)} of 50000 items left out]"


@pytest.mark.parametrize(
    ("whole", "shown"),
    [
        ('{"a":"' + "x" * 99 + '","n":1.10}', '{"a":"' + "x" * 27 + '[cut: 72 of 99 characters left out]","n":1.10}'),
        (
            compact({f"k{number}": number for number in range(99)}),
            '{"k0":0,"k1":1,"k2":2,"k3":3,"k4":4,"k5":5,"[cut]":"93 of 99 members left out"}',
        ),
        ("[not JSON" + "." * 91, "[not JSON" + "." * 34 + "\n[cut: the result has 100 characters]"),
    ],
)
def test_what_was_left_out_is_said_in_its_place(whole, shown):
    assert cut(whole, 80) == shown


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=200),
    lambda inner: st.lists(inner, max_size=12) | st.dictionaries(st.text(max_size=90), inner, max_size=12),
    max_leaves=40,
)


@given(st.lists(VALUES, max_size=5), st.integers(1, 400))
def test_json_never_passes_its_limit_and_stays_valid(value, limit):
    shown = cut(compact(value), limit)
    assert len(shown) <= limit
    if limit >= len('"[cut]"'):
        assert json.loads(shown) == value or "[cut" in shown


def test_an_image_labelled_jpg_is_given_as_jpeg():
    outcome = Outcome(b'""', content=json.dumps([IMAGE | {"mimeType": "image/jpg"}]).encode())
    assert [image.media_type for image in answer_of(outcome, ImageRules().admission()).images] == ["image/jpeg"]
