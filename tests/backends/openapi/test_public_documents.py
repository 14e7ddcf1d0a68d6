"""Other people's documents, where a copy lies beside the checkout. Every call goes to loopback."""

import json
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from callgate.model import Refused

FOLDER = Path(__file__).parents[4] / "shared/data/openapi"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the public OpenAPI documents are absent")


@pytest.mark.parametrize(
    ("name", "count", "skipped"),
    [
        ("adyen-checkout.yaml", 28, []),
        ("circular-paths.yaml", 3, []),
        ("encoding-style.yaml", 1, []),
        ("museum.yaml", 8, []),
        ("parameters-style.json", 25, []),
        ("petstore.yaml", 18, ["uploadFile"]),
        ("qdrant.json", 67, ["recover_from_uploaded_snapshot", "recover_shard_from_uploaded_snapshot"]),
        ("twilio-verify.yaml", 57, []),
    ],
)
async def test_every_operation_but_file_uploads_becomes_a_tool(api, name, count, skipped):
    registry = api.load(FOLDER / name)
    schemas = json.dumps([tool.input_schema for tool in registry.tools.values()])
    assert (len(registry.tools), list(registry.skipped["api"])) == (count, skipped)
    assert [it for it in ('"nullable"', "#/components", "Idempotency-Key") if it in schemas] == []


async def test_petstore_keeps_a_parameter_apart_from_a_member_of_the_body(api):
    tool = api.load(FOLDER / "petstore.yaml").tools["updateUser"]
    seen = await api.call(tool, {"username": "old", "body": {"username": "new"}})
    assert (seen.method, seen.target, seen.body) == ("PUT", "/user/old", b'{"username":"new"}')


async def test_twilio_is_sent_a_form(api):
    tool = api.load(FOLDER / "twilio-verify.yaml").tools["CreateVerification"]
    service = "VA" + "0" * 32
    seen = await api.call(tool, {"ServiceSid": service, "body": {"To": "+15005550006", "Channel": "sms"}})
    assert seen.target == f"/v2/Services/{service}/Verifications"
    assert parse_qsl(seen.body.decode()) == [("To", "+15005550006"), ("Channel", "sms")]


async def test_qdrant_takes_nested_filters_and_nulls(api):
    tool = api.load(FOLDER / "qdrant.json").tools["scroll_points"]
    body = {"filter": {"must": [{"should": [{"key": "city", "match": {"value": "Oslo"}}]}]}, "limit": None}
    assert json.loads((await api.call(tool, {"collection_name": "c", "body": body})).body) == body
    with pytest.raises(Refused, match="/body/filter"):
        tool.prepare({"collection_name": "c", "body": {"filter": {"must": [{"should": 7}]}}}, {})


async def test_each_style_of_the_parameters_document_is_written(api):
    tools = api.load(FOLDER / "parameters-style.json").tools
    arguments = {"primitive": "a", "array": ["b", "c"], "object": {"name": "d"}}
    expected = {
        "paths_matrix_exploded": ";primitive=a/;array=b;array=c/;name=d",
        "paths_label_nonExploded": ".a/.b,c/.name,d",
        "query_form_nonExploded": "?primitive=a&array=b,c&object=name,d",
        "query_pipeDelimited_nonExploded": "?array=b%7Cc&object=name%7Cd",
        "query_deepObject_nonExploded": "?object%5Bname%5D=d",
    }
    for name, ending in expected.items():
        taken = {key: arguments[key] for key in tools[name].input_schema["properties"]}
        assert (await api.call(tools[name], taken)).target.endswith(ending)


async def test_the_encoding_document_explodes_its_multipart_fields(api):
    tool = api.load(FOLDER / "encoding-style.yaml").tools["encoding_form"]
    seen = await api.call(tool, {"body": {"array": ["a", "b"], "object": {"foo": "c d"}}})
    parts = [part.split("\r\n--")[0] for part in seen.body.decode().split("name=")[1:]]
    assert parts == ['"array"\r\n\r\na', '"array"\r\n\r\nb', '"foo"\r\n\r\nc d']
