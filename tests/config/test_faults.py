"""Each fault names its place, its cause and its mend, and no secret."""

import pytest

from callgate.config import environment
from tests.support.configs import faults_of, shop, write

SECRET = "hunter2secret"
SHOP = "backends:\n  shop:\n    type: http\n    base_url: http://127.0.0.1:9\n    tools:\n      charge:\n"


@pytest.mark.parametrize(
    ("setting", "key", "words"),
    [
        ("timeout: 5", "timeout", "Did you mean `timeout_ms`?"),
        ("Method: GET", "Method", "Did you mean `method`?"),
        ("zzz: 1", "zzz", "is not a key of this section. Remove it"),
        ("base_url: http://127.0.0.1", "base_url", "Move it"),
        ("timeout_ms: 5s", "timeout_ms", "must be a whole number. Write digits alone"),
        ("timeout_ms: 0", "timeout_ms", "must be greater than 0"),
        ("max_concurrency: true", "max_concurrency", "must be a number"),
        ("read_only: perhaps", "read_only", "must be true or false"),
        ("rate_limit: 100", "rate_limit", "Write N/s"),
        ("path: https://shop.test/charges", "path", "is a whole URL"),
        ("breaker: off", "breaker", "false to turn it off"),
        ("method: FETCH", "method", "'GET'"),
        ("not_run_statuses: 404", "not_run_statuses", "must be a list"),
        ("not_run_statuses: [200]", "not_run_statuses.0", "400"),
        ("breaker: {failure_ratio: 2}", "breaker.failure_ratio", "less than or equal to 1"),
        ("bind: {customer: {context.user}}", "bind.customer", "Put quotes around"),
        ("bind: {customer: '{contxt.user}'}", "bind.customer", "{context.NAME}"),
        ("input_schema: {type: thing}", "input_schema", "is not a usable JSON Schema"),
        ("input_schema: {type: array}", "input_schema", "Write `type: object`"),
        ("input_schema: {$ref: 'other.json'}", "input_schema", "is not a usable JSON Schema"),
        ("input_schema: {maximum: .inf}", "input_schema.maximum", "a finite number"),
        ("description: !mine text", "description", "Put quotes around it"),
        ("description: ${CG_ABSENT}", "description", "the variable CG_ABSENT is not set. Set it, or write"),
        ("description: ${CG_ABSENT-text}", "description", "Write ${CG_ABSENT} or ${CG_ABSENT:-default}"),
        ("after: [nothing]", "after", "names `nothing`, which is no tool. Correct or remove it"),
        ("after: [charge]", "after", "makes a cycle: charge after charge. Remove"),
    ],
)
def test_a_bad_setting_of_a_tool(tmp_path, setting, key, words):
    path = write(tmp_path, f"{SHOP}        {setting}\n")
    (fault,) = faults_of(path)
    assert fault.startswith(f"{path}:7: backends.shop.tools.charge.{key}: ")
    assert words in fault


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no settings. Start with a `backends:` section"),
        ("- a list", "holds no settings"),
        ("backends:\n\tshop: 1", ":2: is not valid YAML"),
        ("lease_ms: 100\nlease_ms: 200", ':2: is not valid YAML: found duplicate key "lease_ms"'),
        ("lease_ms: 100\n---\nlease_ms: 200", "another document"),
        ("lease_ms: !!int soon", "does not fit its `!!` tag"),
        pytest.param("- " * 2000, "nests too deeply", id="deep"),
        ("# café".encode("latin-1"), "Save it as UTF-8"),
        ("backend: {}", ":1: backend: is not a key of this section. Did you mean `backends`?"),
        ("backends: {a: {type: grpc}}", "backends.a.type: must be one of http, python, mcp and openapi"),
        ("backends: {a: {module: m}}", "backends.a.type: must be one of"),
        ("backends: {a: 5}", "backends.a: must be a section"),
        ("backends: {a: {type: http, tools: {}}}", "backends.a.base_url: is missing. Add it"),
        ("backends: {a b: {type: mcp, command: [x]}}", "backends.a b: cannot be part of a Redis key"),
        ("backends: {a: {type: mcp}}", "backends.a: needs either `command` or `url`"),
        ("backends: {a: {type: mcp, command: run it}}", "backends.a.command: must be a list"),
        ("backends: {a: {type: python, module: cg_absent, tools: {}}}", "backends.a.module: cannot be imported"),
        ("backends: {a: {type: python, module: json.py, tools: {}}}", "without .py"),
        (SHOP.replace(":9", ":9/{context.tenant}"), "base_url: cannot take a value of the context. Move that"),
        ("backends: {a: {type: python, module: json, tools: {nope: }}}", "tools.nope: is not a function"),
        (SHOP.replace("charge", "pay.now"), ":6: backends.shop.tools.pay.now: is not a tool name. Use up to 64"),
        ("defaults: {rate_limit: 1/s}", "cannot hold `rate_limit`, as limits are never inherited"),
        ("redis_cluster: true", "redis_cluster needs a redis_url"),
        ("clients:", "clients: is empty"),
        ("clients: {a: {api_key: ''}}", "clients.a.api_key: holds a key that is empty"),
        ("clients: {a: {api_key: k, tools: }}", "clients.a.tools: is blank"),
    ],
)
def test_a_bad_file(tmp_path, text, words):
    path = write(tmp_path, text)
    (fault,) = faults_of(path)
    assert fault.startswith(str(path))
    assert words in fault


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"redis_url: redis://user:{SECRET}/more@127.0.0.1", "Percent-encode"),
        (f"redis_url: {SECRET}", "is not a Redis URL"),
        (f"redis_sentinel: {{service: s, nodes: ['host:{SECRET}']}}", "host:port"),
        (f"lease_ms: {SECRET}", "whole number"),
        (f"lease_ms: !!int {SECRET}", "tag"),
        (f"clients: {{a: {{api_key: *{SECRET} }}}}", "undefined alias"),
        (f"clients:\n  a:\n    api_key: {SECRET}\n    api_key: {SECRET}2", "duplicate key"),
        (f"clients: {{a: {{api_key: {SECRET}}}, b: {{api_key: {SECRET}}}}}", "a and b share an api_key"),
        (SHOP.replace("127.0.0.1:9", f"user:{SECRET}#@127.0.0.1"), "is not a URL"),
        (SHOP + f'    headers: {{Token: "{SECRET}\\n"}}', "holds a line break"),
    ],
)
def test_no_fault_quotes_a_secret(tmp_path, text, words):
    (fault,) = faults_of(write(tmp_path, text))
    assert words in fault
    assert SECRET not in fault


@pytest.mark.parametrize(
    "url", ["shop.test", "ftp://shop.test", "http://", "http://a b", "http://a\n", "http://[::1", "http://a:99999"]
)
def test_a_bad_url(url):
    (fault,) = faults_of({"backends": shop(base_url=url)})
    assert fault.startswith("configuration: backends.shop.base_url: is not a URL. Write it with")


def test_a_file_that_is_missing_or_a_folder(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        (fault,) = faults_of(path)
        assert fault.startswith(f"{path}: cannot be read: ")
        assert fault.endswith("Name the file with -c")


def test_all_faults_of_a_stage_are_told_at_once(tmp_path):
    faults = faults_of(write(tmp_path, "lease_ms: 1\nlog_level: loud\nlimits:\n  max_call: 5"))
    assert [fault.split(": ")[1] for fault in faults] == ["lease_ms", "log_level", "limits.max_call"]


def test_aliases_cannot_stand_for_an_enormous_file(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "_MAX_VALUES", 1000)
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '[]'] * 10)}]" for n in range(9)]
    (fault,) = faults_of(write(tmp_path, "\n".join(lines)))
    assert "1,000 values. Remove aliases" in fault


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("timeout: 5", "Remove it"),
        ("limits: {max_concurency: 5}", "Did you mean `max_batch_concurrency`?"),
        ("defaults: {breaker: {cooldown: 5}}", "Did you mean `cooldown_ms`?"),
        ("defaults: {max_concurency: 5}", "Remove it"),
        ("clients: {a: {api_key: k, tool: [a]}}", "Did you mean `tools`?"),
        ("backends: {a: {type: python, module: m, tools: {}, header: {}}}", "Did you mean `threads`?"),
        ("backends: {a: {type: python, module: m, tools: {t: {methd: GET}}}}", "Remove it"),
        ("backends: {a: {type: mcp, url: 'http://a.test', header: {}}}", "Did you mean `headers`?"),
        ("backends: {a: {type: mcp, url: 'http://a.test', tls: {certs: a}}}", "Did you mean `cert`?"),
        ("backends: {a: {type: mcp, command: [a], base_url: a}}", "Move it to a section that takes it"),
        (SHOP + "        url: /a", "Move it to a section that takes it"),
    ],
)
def test_only_a_key_that_is_valid_in_that_place_is_suggested(tmp_path, text, fix):
    (fault,) = faults_of(write(tmp_path, text))
    assert f"is not a key of this section. {fix}" in fault
