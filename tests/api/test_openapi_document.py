"""The service against its own description."""

import asyncio
import sys

from tests.support.gateways import call


async def test_every_reference_resolves_and_the_example_runs(start, backend):
    gateway = await start(backends=backend.config({"get_weather": {}, "charge": {}}))
    response = await gateway.http.get("/openapi.json")
    document = response.json()
    named = {part.partition('"')[0] for part in response.text.split('"#/components/schemas/')[1:]}
    assert (
        {"BatchRequest", "CallResult", "CallError", "ProblemDocument"}
        <= named
        <= set(document["components"]["schemas"])
    )
    example = document["paths"]["/v1/batches"]["post"]["requestBody"]["content"]["application/json"]["example"]
    assert (await gateway.batch(*example["calls"]))["succeeded"] == 2


async def test_generated_requests_find_no_server_error(start, backend, on_redis, tmp_path):
    gateway = await start(backends=backend.config(), **on_redis)
    await gateway.one(call("a"))
    run = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.url}/openapi.json"),
        *("--checks", "not_a_server_error", "--seed", "1", "--max-examples", "20", "--phases", "examples,fuzzing"),
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
    )
    report, _ = await run.communicate()
    assert run.returncode == 0, report.decode()
    assert await gateway.metric("callgate_batches_total") > 2
