"""`python -m tests.conformance`. Needs Node 22 or later, on PATH or in .tools/node; installs into .tools/mcp."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.conformance import everything
from tests.support.gateways import LocalGateway

TOOLS = Path(__file__).parents[2] / ".tools"
PACKAGES = ["@modelcontextprotocol/conformance@0.2.0-alpha.12", "@modelcontextprotocol/server-everything@2026.8.31"]
VERSIONS = ["2026-07-28", "2025-11-25"]
NOT_SERVED = re.compile(
    "resource-not-found|^resources-|^prompts-|completion|logging|sampling|elicitation|input-required|with-progress"
    "|session-lifecycle|sse-polling"
)
"""Scenarios of features that /mcp does not declare."""
CHECKS_NOT_SERVED = re.compile("prompts|resources|(undeclared|missing)-capability|independent-requests|loglevel")
"""Single checks of that kind, in scenarios that otherwise apply."""
CHECKS_DECLINED = re.compile("composition-keywords-preserved")
"""It wants `allOf` kept at a schema's root. Providers refuse that, so /mcp folds it."""


def install():
    os.environ["PATH"] = os.pathsep.join(
        map(str, [TOOLS / "node/bin", TOOLS / "mcp/node_modules/.bin", os.environ["PATH"]])
    )
    if not shutil.which("node") or int(subprocess.check_output(["node", "-v"])[1:].split(b".")[0]) < 22:
        sys.exit(
            "Node 22 or later is needed. Install it, or run: micromamba create -p .tools/node -c conda-forge nodejs=22"
        )
    options = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline", "--prefix", TOOLS / "mcp"]
    subprocess.run(["npm", "install", *options, *PACKAGES], check=True)


def run_suite(url, version):
    """Each scenario's checks."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["conformance", "server", "--url", url, "--spec-version", version, "--suite", "all", "-o", folder]
        subprocess.run(command, capture_output=True, timeout=600, check=False)
        return {
            re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", path.parent.name): json.loads(path.read_text())
            for path in sorted(Path(folder).glob("*/checks.json"))
        }


def judge(version, scenarios):
    verdicts = Counter()
    for name, checks in scenarios.items():
        if NOT_SERVED.search(name):
            verdicts["not applicable"] += 1
            continue
        failed = [it for it in checks if it["status"] == "FAILURE"]
        faults = [it for it in failed if not (CHECKS_NOT_SERVED.search(it["id"]) or CHECKS_DECLINED.search(it["id"]))]
        verdict = "failed" if faults else "passed in the checks that apply" if failed else "passed"
        verdicts[verdict] += 1
        print(f"  {name}: {verdict}", *(f"    {it['id']}: {it.get('errorMessage')}" for it in failed), sep="\n")
    print(f"{version}: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.most_common())}\n")
    return verdicts["passed"] > 0 and not verdicts["failed"]


async def main():
    fixtures = {"type": "mcp", "command": [sys.executable, str(Path(__file__).with_name("fixtures.py"))]}
    async with LocalGateway({"backends": {"fixtures": fixtures}, "log_level": "error"}) as gateway:
        url = f"{gateway.url}/mcp"
        met = [judge(version, await asyncio.to_thread(run_suite, url, version)) for version in VERSIONS]
    await everything.check()
    return all(met)


if __name__ == "__main__":
    install()
    sys.exit(0 if asyncio.run(main()) else 1)
