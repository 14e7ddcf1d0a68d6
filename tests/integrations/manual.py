"""Runs the examples and the manual's code as they are written, against the fixture `demo`."""

import asyncio
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAY_OUT = {"id": "pay", "name": "pay_out", "args": {"cents": 50_000}}


async def run_example(framework, capsys):
    await asyncio.to_thread(runpy.run_path, str(ROOT / "examples" / f"{framework}_agent.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "read_file: Pack an umbrella.\n" in printed
    assert printed.endswith("Your note is saved.\n")


async def run_manual(heading, model, demo, page="docs/frameworks.md"):
    """The first code after that heading, with a model that asks for one payment."""

    async def payments():
        return (await demo.one({"id": "ledger", "name": "read_ledger"}))["result"].get("pay_out", 0)

    section = (ROOT / page).read_text().partition(f"\n{heading}")[2]
    before = await payments()
    await asyncio.to_thread(exec, re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], {"model": model})
    assert await payments() == before + 1
