"""A short chaos run, and proof that its checks can fail."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import callgate
from tests.chaos.agents import Exchange
from tests.chaos.audit import breaches
from tests.chaos.ledger import RATE, SLOTS, Entry

OK = {"id": "0", "status": "ok", "result": {"order": "7"}}
NOT_RUN = {"id": "0", "status": "error", "error": {"may_have_run": False}}
BOOKED = Entry("charge", "7", "trace", "a", 0, 1)


def chaos(seconds, **env):
    command = [sys.executable, "-m", "tests.chaos", "--seconds", str(seconds)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def test_a_short_run_keeps_the_promises():
    run = chaos(12)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"Faults: [1-9]", run.stdout)


def test_without_its_claim_the_gateway_is_caught_writing_twice(tmp_path):
    script = shutil.copytree(Path(callgate.__file__).parent, tmp_path / "callgate") / "store/lua/keys.lua"
    script.write_text(script.read_text() + "function op.key_claim() return { 'mine' } end\n")
    run = chaos(1, PYTHONPATH=str(tmp_path))
    assert run.returncode == 1
    assert re.search(r"Writes run twice +[1-9]", run.stdout), run.stdout + run.stderr


def crowd(tool, count):
    return [Entry(tool, f"other-{n}", "other", "a", 0, 1) for n in range(count)]


@pytest.mark.parametrize(
    ("heard", "entries", "broken"),
    [
        ([OK], [BOOKED, *crowd("refund", SLOTS)], None),
        ([OK], [BOOKED, BOOKED], "Writes run twice"),
        ([], [], "Calls not answered once"),
        ([OK, OK], [BOOKED], "Calls not answered once"),
        ([OK], [], "`ok` with no ledger entry"),
        ([NOT_RUN], [BOOKED], "`may_have_run: false` on an attempt in the ledger"),
        ([NOT_RUN], crowd("refund", SLOTS + 1), "Limits exceeded: concurrency"),
        ([NOT_RUN], crowd("mail", RATE + 1), "Limits exceeded: a rate"),
        ([NOT_RUN], crowd("edit", 2), "Limits exceeded: a resource"),
    ],
)
def test_each_count_sees_its_breach(heard, entries, broken):
    exchange = Exchange([{"idempotency_key": "7"}], "trace", done={"succeeded": 1})
    for result in heard:
        exchange.hear("result", "1", result, set())
    counts = breaches([[exchange]], entries, thaws=[])
    assert {label: count for label, count in counts.items() if count} == ({broken: 1} if broken else {})
