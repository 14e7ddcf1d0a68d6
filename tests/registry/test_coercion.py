"""`coerce_arguments`: arguments as models write them."""

import copy

import pytest

from callgate.model import Refused
from callgate.registry.schemas.coercion import MAX_STEPS
from tests.support.configs import registry_of

INTEGER, STRING, NULL = ({"type": name} for name in ("integer", "string", "null"))
INTEGERS = {"type": "array", "items": INTEGER}
PAGE = {"type": "object", "properties": {"size": INTEGER, "after": STRING}, "required": ["size"]}
REFERENCE = {"$result": "a", "pointer": "/0"}


def tool_of(schema, **policy):
    return registry_of({"t": {"input_schema": schema} | (policy or {"read_only": True})}).tools["t"]


def read(schema, value):
    """Also checks that what was sent stays as it was, and that reading the result again changes nothing."""
    tool, sent = tool_of({"properties": {"x": schema}, "required": ["x"], "$defs": {"page": PAGE}}), {"x": value}
    before = copy.deepcopy(sent)
    arguments = tool.read_arguments(sent)
    assert (repr(sent), repr(tool.read_arguments(arguments))) == (repr(before), repr(arguments))
    return arguments["x"]


def kind(name, **properties):
    return {"type": "object", "properties": {"kind": {"const": name}, **properties}}


@pytest.mark.parametrize(
    ("schema", "sent", "converted"),
    [
        (INTEGER, "10", 10),
        (INTEGER, "10.0", 10),
        (INTEGER, "9007199254740993", 9007199254740993),
        ({"type": "number"}, "-1.50", -1.5),
        ({"type": "boolean"}, "false", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [INTEGER, NULL]}, "10", 10),
        ({"anyOf": [INTEGER, NULL]}, "null", None),
        ({"anyOf": [{"const": "auto"}, INTEGER]}, "10", 10),
        (INTEGERS, '[1, "2"]', [1, 2]),
        (INTEGERS, [1] * 5000 + ["2"], [1] * 5000 + [2]),
        (INTEGERS, ["-1", "0", "20"] * 5000, [-1, 0, 20] * 5000),
        (INTEGERS, [REFERENCE, "2"], [REFERENCE, 2]),
        ({"prefixItems": [STRING, INTEGER]}, ["1", "1"], ["1", 1]),
        ({"additionalProperties": INTEGER}, {"a": "1"}, {"a": 1}),
        ({"$ref": "#/$defs/page"}, '{"size": "5", "after": null}', {"size": 5}),
        ({"anyOf": [{"$ref": "#/$defs/page"}, NULL]}, {"size": "5", "after": "7"}, {"size": 5, "after": "7"}),
        ({"allOf": [PAGE, {"properties": {"n": INTEGER}}]}, {"size": "5", "n": "6"}, {"size": 5, "n": 6}),
        ({"oneOf": [kind("a", n=STRING), kind("b", n=INTEGER)]}, {"kind": "b", "n": "1"}, {"kind": "b", "n": 1}),
        ({"if": kind("a"), "then": kind("a", n=INTEGER)}, {"kind": "a", "n": "1"}, {"kind": "a", "n": 1}),
        ({"type": "object", "properties": {"a[b]": INTEGER}}, '{"a_b": "1"}', {"a[b]": 1}),
    ],
    ids=lambda it: str(it)[:25],
)
def test_a_refused_value_with_one_reading_is_converted(schema, sent, converted):
    assert repr(read(schema, sent)) == repr(converted)


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        *((INTEGER, text) for text in ("007", "1,000", " 1", "", "ten", "true", '"1"', "[1]", "١")),
        *(({"type": "number"}, text) for text in ("NaN", "1e999", "1e-999", "0.12345678901234567890123")),
        *(({"type": "boolean"}, value) for value in ("yes", "1", 0)),
        *((STRING, value) for value in (10, True, ["a"], None)),
        *((INTEGERS, value) for value in (1, "1", "1,2", "[1", "[1e999]", [None])),
        ({"type": "object"}, '{"a": 1, "a": 2}'),
        ({"type": ["string", "integer"]}, "10"),
        ({"maxLength": 1}, "10"),
        (PAGE, {"size": None}),
        (PAGE, REFERENCE),
        ({"properties": {"note": {"type": ["string", "null"]}}, "required": ["other"]}, {"note": None}),
        ({"additionalProperties": INTEGER}, {"a": None}),
        ({"oneOf": [kind("a", n=STRING), kind("b", n=INTEGER)]}, {"kind": "a", "n": "1"}),
        ({"anyOf": [kind("a", m=INTEGER, n=STRING), kind("a", m=STRING, n=INTEGER)]}, {"m": "1", "n": "1"}),
        (INTEGERS, ["1,2"]),
        (INTEGERS, ["1e1"] * (MAX_STEPS + 1)),
    ],
    ids=lambda it: str(it)[:25],
)
def test_any_other_value_is_left_as_it_was_sent(schema, sent):
    assert repr(read(schema, sent)) == repr(sent)


@pytest.mark.parametrize(
    ("policy", "size"),
    [
        ({"read_only": True}, 5),
        ({"idempotent": True}, "5"),
        ({"coerce_arguments": True}, 5),
        ({"read_only": True, "coerce_arguments": False}, "5"),
    ],
)
def test_only_a_read_is_converted_by_default(policy, size):
    assert tool_of(PAGE, **policy).read_arguments({"size": "5"}) == {"size": size}


def test_a_bound_argument_is_not_missed_and_cannot_be_smuggled_in_as_text():
    schema = {"properties": {"page": PAGE | {"required": ["size", "after"]}}}
    tool, context = tool_of(schema, read_only=True, bind={"page.after": "{context.user}"}), {"user": "7"}
    arguments = tool.read_arguments({"page": '{"size": "5", "after": "other"}'})
    assert tool.bind(arguments, context) == {"page": {"size": 5, "after": "7"}}


def test_the_message_is_about_what_could_not_be_converted():
    tool = tool_of({"properties": {"a": INTEGER, "b": INTEGER | {"minimum": 1}}})
    with pytest.raises(Refused, match=r"^Invalid arguments. /b: 0 is less than the minimum of 1$"):
        tool.prepare(tool.read_arguments({"a": "1", "b": "0"}), {})


NUMBER, BOOLEAN = {"type": "number"}, {"type": "boolean"}
LINE = {"properties": {"n": NUMBER, "ok": BOOLEAN, "sku": STRING, "ids": INTEGERS, "page": {"$ref": "#/$defs/page"}}}


@pytest.mark.parametrize(
    ("item", "items"),
    [
        (NUMBER, ["1", "-0.5", "10.00", "1.50", "48.8583701", "-0.0", 3, "9" * 30]),
        ({"type": ["boolean", "integer", "null"]}, ["true", "false", "0", None]),
        (INTEGERS, [["1", 2], [], ["3"], REFERENCE]),
        ({"additionalProperties": INTEGER}, [{"id": 1, "a": "1"}, {}, {"b": "2"}]),
        ({"anyOf": [LINE | {"type": "object"}, NULL]}, [{"n": "1", "sku": "1", "other": "1"}, None]),
        (LINE, [{"ok": "true", "n": None, "ids": ["1"]}, {"page": {"size": "5", "after": None}}, {}]),
        (PAGE, [{"size": "5"}, {"size": 6, "after": "7"}]),
    ],
    ids=lambda it: str(it)[:25],
)
def test_a_long_list_is_converted_as_a_short_one_is(item, items):
    schema = {"anyOf": [{"type": "array", "items": item}, NULL]}
    few = read(schema, items)
    assert repr(few) != repr(items)
    assert repr(read(schema, items * 2 * MAX_STEPS)) == repr(few * 2 * MAX_STEPS)


@pytest.mark.parametrize("text", ["007", "1,2", "0.12345678901234567890123", "1.", "1\n", "true", "١"])
def test_a_long_list_gets_no_reading_that_a_short_one_would_not(text):
    assert read({"items": NUMBER}, ["1"] * 2 * MAX_STEPS + [text])[-1] == text


def test_beside_a_long_list_other_values_are_still_converted():
    sent = {"ids": ["1"] * 2 * MAX_STEPS, "page": '{"size": "5"}'}
    assert read(LINE, sent) == {"ids": [1] * 2 * MAX_STEPS, "page": {"size": 5}}


def test_the_id_in_a_reference_stays_a_string_in_a_long_list():
    sent = [{"a": "1"}] * 2 * MAX_STEPS + [{"$result": "1"}]
    assert read({"items": {"additionalProperties": INTEGER}}, sent)[-1] == {"$result": "1"}
