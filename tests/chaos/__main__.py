"""`python -m tests.chaos` prints what happened, and exits with 1 if a promise was broken."""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.bench.report import heading, show
from tests.chaos import audit
from tests.chaos.agents import Agents
from tests.chaos.faults import Faults, Site
from tests.chaos.ledger import Ledger

_AGENTS = 16


async def run(seed, seconds, folder):
    async with Ledger(seed) as ledger, Site(folder, ledger) as site, asyncio.TaskGroup() as tasks:
        await site.open()
        agents, no_faults, no_calls = Agents(seed, site.urls), asyncio.Event(), asyncio.Event()
        faults = Faults(seed, site, agents)
        tasks.create_task(agents.work(_AGENTS, no_calls))
        asyncio.get_running_loop().call_later(seconds, no_faults.set)
        await faults.strike(no_faults)
        no_calls.set()
    return agents, faults, ledger.entries, site.crashes()


def report(agents, faults, entries, crashes):
    heading("Work")
    show("Calls", f"{agents.calls:,}", "duplicates included, resends not")
    show("Resends of a batch", f"{sum(len(job) - 1 for job in agents.jobs):,}")
    show("Writes in the backend's ledger", f"{len(entries):,}")
    limited = [entry for entry in entries if entry.tool != "charge"]
    held_up = sum(audit.was_held_up(entry, faults.thaws) for entry in limited)
    show("… under a limit", f"{len(limited):,}", f"{held_up} not judged: sent just as a frozen worker went on")
    heading(f"Faults: {faults.counts.total()}")
    for kind, count in sorted(faults.counts.items()):
        show(kind, count)
    heading("Last answers")
    for answer, count in (answers := audit.last_answers(agents.jobs)).most_common():
        show(answer, f"{count:,}")
    show("Share of outcome_unknown", f"{answers['outcome_unknown'] / answers.total():.2%}")
    heading("Must be 0")
    for label, count in (breaches := audit.breaches(agents.jobs, entries, faults.thaws)).items():
        show(label, count)
    show("Crashes in the gateways' logs", len(crashes), crashes[0] if crashes else "")
    return bool(entries) and not any(breaches.values()) and not crashes


parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--seconds", type=float, default=60, help="how long faults go on (default: 60)")
parser.add_argument("--seed", type=int, default=1, help="fixes the series of faults, not their timing (default: 1)")
options, began = parser.parse_args(), time.monotonic()
with tempfile.TemporaryDirectory() as scratch:
    observed = uvloop.run(run(options.seed, options.seconds, Path(scratch)))
print(f"Seed {options.seed}, {time.monotonic() - began:.0f} s")
sys.exit(not report(*observed))
