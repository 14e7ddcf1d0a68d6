"""Reading a batch's events one at a time, with a parser that is not the gateway's own."""

from httpx_sse import EventSource


class Stream:
    @classmethod
    async def open(cls, http, method, path, **request):
        response = await http.send(http.build_request(method, path, **request), stream=True)
        assert response.status_code == 200, await response.aread()
        return cls(response)

    def __init__(self, response):
        self.response = response
        self.batch_id = response.headers["Callgate-Batch-Id"]
        self.events = []
        """All that were read so far. Each has `event`, `id` and `json()`."""
        self._source = EventSource(response).aiter_sse()

    async def next(self, name="result"):
        """The data of the next event of that name."""
        async for event in self._source:
            self.events.append(event)
            if event.event == name:
                return event.json()
        raise AssertionError(f"the stream ended without {name}, after {self.events}")

    async def rest(self):
        """Read to the end. Returns all results by id, and checks that none came twice and that `done` was last."""
        self.events += [event async for event in self._source]
        assert self.events[-1].event == "done"
        results = [event.json() for event in self.events if event.event == "result"]
        assert len({result["id"] for result in results}) == len(results)
        return {result["id"]: result for result in results}

    @property
    def done(self):
        return self.events[-1].json()

    async def close(self):
        await self.response.aclose()
