"""Agents that leave resuming and resending to the Python client, for batches and for streamed turns."""

import asyncio
import contextlib
import random

import httpx

import callgate
from tests.chaos.agents import MAX_WAIT_S
from tests.chaos.observations import ClientJob
from tests.formats.providers import stream

_READ_TIMEOUT_S = 2
"""Shorter than the longest freeze, so that the client also gives up on workers that later go on."""
_CANCELS = 0.15


class _Balancer(httpx.AsyncHTTPTransport):
    """Sends each request to any worker, dead ones included."""

    def __init__(self, site, seen, chance):
        super().__init__(limits=httpx.Limits(max_connections=None))
        self._site = site
        self._seen = seen
        self._chance = chance

    async def handle_async_request(self, request):
        worker = self._site.any_worker(self._chance)
        request.url = request.url.copy_with(port=httpx.URL(worker.url).port)
        try:
            response = await super().handle_async_request(request)
        except AttributeError as error:  # anyio on uvloop, if a connection is reset in the moment that it is made
            if error.name != "getpeername":
                raise
            raise httpx.ConnectError("reset") from None
        if batch_id := response.headers.get("Callgate-Batch-Id"):
            self._seen.owners.setdefault(batch_id, worker.name)
        return response


class ClientAgents(contextlib.AsyncExitStack):
    def __init__(self, seed, site, seen):
        super().__init__()
        self._chance = random.Random(f"{seed} clients")
        self._site = site
        self._seen = seen
        balancer = _Balancer(site, seen, self._chance)
        self._http = httpx.AsyncClient(transport=balancer, timeout=_READ_TIMEOUT_S, trust_env=False)
        self.push_async_callback(self._http.aclose)
        url = site.any_worker(self._chance).url
        self._new_client = lambda listener: callgate.AsyncClient(url, http=self._http, listener=listener)

    async def run_batch(self, calls, options):
        async with self._job(calls) as (job, client):
            batch = await client.batch(calls, **options)
            if options["resumable"] and self._chance.random() < _CANCELS:
                with contextlib.suppress(callgate.RequestRefused):  # Redis may never have had the batch
                    await batch.cancel()
            job.results = [result async for result in batch]

    async def run_turn(self, calls, options):
        parts = [(f"call_{index}", call["name"], call["arguments"]) for index, call in enumerate(calls)]
        async with self._job(calls) as (job, client):
            turn = await client.turn("openai-chat", _slowly(stream("openai-chat", *parts)), **options)
            job.results, job.messages, job.is_cut_short = turn.results, turn.messages, bool(turn.error)

    @contextlib.asynccontextmanager
    async def _job(self, calls):
        self._seen.client_jobs.append(job := ClientJob(calls))

        def listen(event):
            if event.name == "accepted":
                job.tries.setdefault(event.data["batch_id"], {})
            elif event.name == "result":
                next(reversed(job.tries.values())).setdefault(event.data["index"], event.data)
            elif event.name == "done":
                self._seen.endings[event.data["batch_id"]] = event.data

        client = self._new_client(listen)
        client._gateway.has_answered = True  # as for an agent's long-lived client, which has all its patience
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                yield job, client
        except (callgate.GatewayError, TimeoutError) as error:
            job.failure = repr(error)


async def _slowly(events):
    for event in events:
        await asyncio.sleep(0.005)
        yield event
