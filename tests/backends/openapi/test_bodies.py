from email import message_from_bytes, policy
from urllib.parse import parse_qsl

import pytest

from callgate.model import Refused

FORM = "application/x-www-form-urlencoded"


def body(*media_types, required=False, **media):
    return {"required": required, "content": dict.fromkeys(media_types, media)}


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        (["application/xml", FORM, "application/json"], "application/json"),
        (["Application/JSON; charset=utf-8"], "application/json"),
        (["application/merge-patch+json"], "application/merge-patch+json"),
        (["*/*"], "application/json"),
    ],
)
async def test_json_is_preferred_and_any_value_can_be_the_body(api, offered, chosen):
    seen = await api.call(api.tool(requestBody=body(*offered)), {"body": [2**64 + 1, None, "東京"]})
    assert (seen.headers["Content-Type"], seen.body.decode()) == (chosen, '[18446744073709551617,null,"東京"]')


async def test_only_an_optional_body_may_be_left_out(api):
    seen = await api.call(api.tool(requestBody=body("application/json")), {})
    assert (seen.body, seen.headers.get("Content-Type")) == (b"", None)
    with pytest.raises(Refused, match="body"):
        api.tool(requestBody=body("application/json", required=True)).prepare({}, {})


async def test_a_body_without_content_is_no_argument(api):
    assert api.tool(requestBody=body()).input_schema["properties"] == {}


async def test_a_form_follows_the_encoding_of_each_field(api):
    encoding = {
        "meta": {"style": "deepObject", "explode": True},
        "ids": {"explode": False},
        "raw": {"contentType": "application/json"},
    }
    fields = {"to": "+1 &=é", "tags": ["a", "b"], "rule": {"a": 1}, "none": None}
    fields |= {"meta": {"a": {"b": [1]}}, "ids": [1, 2], "raw": ["x"]}
    seen = await api.call(api.tool(requestBody=body(FORM, encoding=encoding)), {"body": fields})
    assert seen.headers["Content-Type"] == FORM
    assert parse_qsl(seen.body.decode()) == [
        *[("to", "+1 &=é"), ("tags", "a"), ("tags", "b"), ("rule", '{"a":1}')],
        *[("meta[a][b][0]", "1"), ("ids", "1,2"), ("raw", '["x"]')],
    ]


async def test_a_form_must_be_an_object(api):
    with pytest.raises(Refused, match="must be an object"):
        api.tool(requestBody=body(FORM)).prepare({"body": "a=1"}, {})


async def test_a_multipart_form_has_one_part_for_each_field(api):
    tool = api.tool(requestBody=body("multipart/form-data"))
    seen = await api.call(tool, {"body": {'a"\r\nX: y': "one\r\n--two", "rule": {"a": 1}}})
    head = f"Content-Type: {seen.headers['Content-Type']}\r\n\r\n".encode()
    parts = message_from_bytes(head + seen.body, policy=policy.HTTP).iter_parts()
    assert [
        (it.get_param("name", header="Content-Disposition"), it["Content-Type"], it.get_payload()) for it in parts
    ] == [
        ("a%22%0D%0AX: y", None, "one\r\n--two"),
        ("rule", "application/json", '{"a":1}'),
    ]


JSON_PATCH, MERGE_PATCH = "application/json-patch+json", "application/merge-patch+json"
OBJECT, OPERATIONS = {"schema": {"type": "object"}}, {"schema": {"type": "array", "items": {"required": ["op"]}}}
KUBERNETES = ["application/apply-patch+yaml", JSON_PATCH, MERGE_PATCH, "application/strategic-merge-patch+json"]


@pytest.mark.parametrize(
    ("content", "for_an_object"),
    [
        (dict.fromkeys(KUBERNETES, OBJECT), MERGE_PATCH),
        ({JSON_PATCH: OPERATIONS, MERGE_PATCH: OBJECT}, MERGE_PATCH),
        ({JSON_PATCH: None, MERGE_PATCH: None}, MERGE_PATCH),
        ({JSON_PATCH: OPERATIONS, "application/json": OBJECT}, "application/json"),
    ],
)
async def test_the_body_chooses_the_kind_of_patch(api, content, for_an_object):
    tool = api.tool(method="patch", requestBody={"content": content})
    bodies = {"spec": {"replicas": 2}}, [{"op": "remove", "path": "/spec"}]
    sent = [(await api.call(tool, {"body": it})).headers["Content-Type"] for it in bodies]
    assert sent == [for_an_object, JSON_PATCH]


@pytest.mark.parametrize(("media", "value"), [(OBJECT, {}), ({"schema": {"type": "array"}}, [1])])
async def test_json_patch_listed_for_an_ordinary_body_is_not_used(api, media, value):
    tool = api.tool(requestBody=body(JSON_PATCH, "application/json", **media))
    assert tool.input_schema["properties"]["body"] == media["schema"]
    assert (await api.call(tool, {"body": value})).headers["Content-Type"] == "application/json"
