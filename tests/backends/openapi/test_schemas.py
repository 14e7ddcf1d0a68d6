import pytest

from callgate.model import Refused


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


SCHEMAS = {
    "Name": {"type": "string"},
    "Id": {"type": "integer", "readOnly": True},
    "Tree": {"type": "object", "properties": {"n": {"type": "integer"}, "kids": {"items": ref("Tree")}}},
    "Stored": {"properties": {"id": ref("Id")}},
    "Cat": {"type": "object"},
    "Dog": {"type": "object"},
    "a/b é": {"type": "boolean"},
    "a_b__": {"type": "integer"},
}


def tool_for(api, schema):
    return api.tool(requestBody={"content": {"application/json": {"schema": schema}}}, schemas=SCHEMAS)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "string", "nullable": False}, "a", None),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"allOf": [ref("Name")], "nullable": True}, None, 1),
        ({"anyOf": [ref("Name"), {"nullable": True}]}, None, 1),
        ({"type": ["string", "null"]}, None, 1),
        ({"minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        ({"maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"exclusiveMaximum": 1}, 0, 1),
        (ref("Tree"), {"kids": [{"kids": [{"n": 1}]}]}, {"kids": [{"kids": [{"n": "one"}]}]}),
        ({"properties": {"id": ref("Id"), "a": {}}, "required": ["id", "a"]}, {"a": 1}, {}),
        ({"properties": {"nullable": ref("Name"), "$ref": ref("Name")}}, {"nullable": "a"}, {"$ref": 1}),
        ({"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}}, {"kind": "Cat"}, 1),
        ({"prefixItems": [ref("a~1b%20é"), ref("a_b__")]}, [True, 1], [1, True]),
        ({"type": "string", "pattern": "^(?!x)"}, "a", "x"),
        ({"pattern": r"^[\w-.]+\d-[+-\da-c]$"}, "a-b.1-b", "a/1-b"),
        ({"pattern": r"^[\\-a]$"}, "^", "-"),
        ({"type": "string", "title": 404, "description": None, "maxLength": None, "enum": None}, "a", 1),
        ({"const": None}, None, 1),
        ({"allOf": [ref("Stored"), {"required": ["id", "a"]}]}, {"a": 1}, {}),
        ({"allOf": [ref("Stored")], "required": ["id", "a"]}, {"a": 1}, {}),
        ({"properties": {"id": {"allOf": [ref("Id")]}}, "required": ["id", "a"]}, {"a": 1}, {}),
    ],
)
async def test_a_schema_means_what_the_document_meant(api, schema, good, bad):
    tool = tool_for(api, schema)
    await api.call(tool, {"body": good})
    with pytest.raises(Refused, match="/body"):
        tool.prepare({"body": bad}, {})


async def test_a_tool_carries_only_the_definitions_and_keywords_that_it_needs(api):
    tool = tool_for(api, {"items": ref("Name"), "example": ["a"], "xml": {}, "x-internal": 1, "nullable": False})
    assert tool.input_schema == {
        "type": "object",
        "properties": {"body": {"items": {"$ref": "#/$defs/Name"}, "examples": [["a"]]}},
        "additionalProperties": False,
        "$defs": {"Name": {"type": "string"}},
    }


async def test_a_long_chain_of_references_needs_no_deep_stack(api):
    schemas = {f"s{n}": {"properties": {"next": ref(f"s{n + 1}")}} for n in range(2000)} | {"s2000": {}}
    tool = api.tool(requestBody={"content": {"application/json": {"schema": ref("s0")}}}, schemas=schemas)
    assert len(tool.input_schema["$defs"]) == 2000
