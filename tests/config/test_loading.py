"""What a file, and the environment, are taken to mean."""

import codecs
import re
from pathlib import Path

import pytest

from callgate.config import load_config
from callgate.model import Identity
from callgate.registry import Registry
from tests.support.configs import faults_of, shop, write

FILE = """\
backends:
  shop:
    type: http
    base_url: http://127.0.0.1:9
    tools:
      find:
        description: |
          注文を探す
          второй ряд
"""


@pytest.mark.parametrize(
    "data", [FILE.encode(), codecs.BOM_UTF8 + FILE.encode(), FILE.replace("\n", "\r\n").encode(), FILE.encode("utf-16")]
)
def test_a_file_as_editors_save_it(tmp_path, data):
    tool = load_config(write(tmp_path, data)).backends["shop"].tools["find"]
    assert tool.description == "注文を探す\nвторой ряд\n"


@pytest.mark.parametrize("text", ["NO", "on", "12:30:00", "2024-01-01", "1.10", "007", "1e3", "0x1F", "true", "="])
def test_a_header_is_sent_as_it_is_written(tmp_path, text):
    section = load_config(write(tmp_path, f"{FILE}    headers:\n      X-Value: {text}\n")).backends["shop"]
    assert section.headers == {"X-Value": text}


def test_numbers_in_a_schema_stay_numbers(tmp_path):
    schema = "{properties: {query: {maximum: 18446744073709551617, minimum: 0.5, enum: [1, '1', true, null]}}}"
    tool = load_config(write(tmp_path, f"{FILE}        input_schema: {schema}\n")).backends["shop"].tools["find"]
    assert tool.input_schema["properties"]["query"] == {
        "maximum": 2**64 + 1,
        "minimum": 0.5,
        "enum": [1, "1", True, None],
    }


def test_anchors_and_merges(tmp_path):
    text = FILE + "      first: &read {read_only: &yes true, timeout_ms: 5}\n      second: {<<: *read, timeout_ms: 7}\n"
    second = load_config(write(tmp_path, text)).backends["shop"].tools["second"]
    assert (second.read_only, second.timeout_ms) == (True, 7)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a ${CG_SET} b ${CG_SET}", "a x: #y b x: #y"),
        ("${CG_SET:-other}", "x: #y"),
        ("${CG_ABSENT:-http://a:1/b}", "http://a:1/b"),
        ("${CG_ABSENT:-}", ""),
        ("${CG_EMPTY:-other}", "other"),
        ("${CG_EMPTY}", ""),
        ("${CG_NESTED}", "${CG_SET}"),
        ("$${CG_SET} $CG_SET $5 {context.user}", "${CG_SET} $CG_SET $5 {context.user}"),
    ],
)
def test_variables(monkeypatch, text, value):
    for name, given in {"CG_SET": "x: #y", "CG_EMPTY": "", "CG_NESTED": "${CG_SET}"}.items():
        monkeypatch.setenv(name, given)
    assert load_config({"backends": shop(query={"q": text})}).backends["shop"].query == {"q": value}


def test_a_variable_can_fill_a_number_or_a_switch(monkeypatch):
    monkeypatch.setenv("CG_SLOTS", "12")
    section = shop(max_concurrency="${CG_SLOTS}", read_only="${CG_ABSENT:-true}", breaker="${CG_ABSENT:-false}")
    loaded = load_config({"backends": section}).backends["shop"]
    assert (loaded.max_concurrency, loaded.read_only, loaded.breaker) == (12, True, None)


def test_the_environment_wins_over_the_file(monkeypatch):
    monkeypatch.setenv("CALLGATE_REDIS_URL", "redis://127.0.0.1:9/1")
    monkeypatch.setenv("CALLGATE_LEASE_MS", "500")
    monkeypatch.setenv("CALLGATE_KEY_PREFIX", "")
    monkeypatch.setenv("CALLGATE_DEFAULTS", '{"timeout_ms": 9}')
    monkeypatch.setenv("CALLGATE_LIMITS__MAX_CALLS", "7")
    monkeypatch.setenv("CALLGATE_URL", "is for clients")
    file = {"redis_url": "${CG_ABSENT}", "lease_ms": 900, "key_prefix": "own", "limits": {"max_open_calls": 3}}
    config = load_config(file)
    assert (config.redis_url, config.lease_ms, config.key_prefix) == ("redis://127.0.0.1:9/1", 500, "own")
    assert (config.defaults.timeout_ms, config.limits.max_calls, config.limits.max_open_calls) == (9, 7, 3)


@pytest.mark.parametrize(
    ("variable", "text", "start"),
    [
        ("CALLGATE_LEASE_MS", "soon", "CALLGATE_LEASE_MS: must be a whole number"),
        ("CALLGATE_LIMITS__MAX_CALL", "5", "CALLGATE_LIMITS__MAX_CALL: is not a key"),
        ("CALLGATE_DEFAULTS", "{timeout_ms: 0}", "CALLGATE_DEFAULTS.timeout_ms: must be greater"),
        ("CALLGATE_DEFAULTS", "{timeout_ms", "CALLGATE_DEFAULTS: is neither JSON nor YAML"),
    ],
)
def test_a_fault_in_an_override_names_its_variable(monkeypatch, variable, text, start):
    monkeypatch.setenv(variable, text)
    (fault,) = faults_of({})
    assert fault.startswith(start)


def test_offline_needs_no_variable():
    section = shop(base_url="${CG_URL}/v1", rate_limit="${CG_N}/s", headers={"Authorization": "Bearer ${CG_TOKEN}"})
    clients = {"a": {"api_key": "key-${CG_A}"}, "b": {"api_key": ["key-${CG_B}"]}}
    file = {"redis_url": "redis://:${CG_PASSWORD}@${CG_HOST}:${CG_PORT}", "backends": section, "clients": clients}
    unset = load_config(file, offline=True).source.unset
    assert len(unset) == len(faults_of(file)) == 8


def test_the_example_in_the_manual(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text("utf-8")
    for name in ("BILLING_TOKEN", "ASSISTANT_KEY", "OPS_KEY"):
        monkeypatch.setenv(name, name.lower())
    monkeypatch.delenv("REDIS_URL", raising=False)
    config = load_config(write(tmp_path, re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]))
    tools = Registry(config).snapshot.tools_of(Identity("assistant", config.clients["assistant"].tools))
    assert {name: tool.is_write for name, tool in tools.items()} == {"get_invoice": False, "pay_invoice": True}
    assert tools["pay_invoice"].bind({"number": "7"}, {"account": "a7"}) == {"number": "7", "account": "a7"}
