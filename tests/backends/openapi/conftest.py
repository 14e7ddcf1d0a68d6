import json
from dataclasses import dataclass

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from callgate.backends.base import Attempt
from callgate.config import load_config
from callgate.registry import Registry


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    body: bytes


class Api:
    """A server on loopback that records requests as they were written, and registries that point at it."""

    def __init__(self, folder):
        self.folder = folder
        self.server = RawTestServer(self._handle)
        self.requests = []
        self.pages = {}
        self.registries = []

    @property
    def url(self):
        return str(self.server.make_url("")).rstrip("/")

    def load(self, spec, **settings):
        """`spec` is a document, or a path or URL of one."""
        if isinstance(spec, dict):
            (self.folder / "spec.json").write_text(json.dumps(spec))
            spec = self.folder / "spec.json"
        backend = {"type": "openapi", "spec": str(spec), "base_url": self.url} | settings
        self.registries.append(Registry(load_config({"backends": {"api": backend}})))
        return self.registries[-1]

    def tool(self, path="/it", method="post", *, schemas=None, settings=None, **operation):
        document = self.document({path: {method: {"operationId": "it", **operation}}}, schemas)
        return self.load(document, **settings or {}).tools["it"]

    @staticmethod
    def document(paths, schemas=None, **more):
        return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas or {}}, **more}

    async def call(self, tool, arguments, *, key=None, context=None):
        """What the server saw of the call."""
        send = tool.prepare(tool.bind(arguments, context or {}), context or {})
        outcome = await send(Attempt(1, tool.policy, key, {}))
        assert (outcome.error, outcome.result) == (None, b"{}")
        return self.requests[-1]

    async def _handle(self, request):
        self.requests.append(Seen(request.method, request.raw_path, dict(request.headers), await request.read()))
        page = self.pages.get(request.path, {})
        if isinstance(page, web.Response):
            return page
        return web.Response(status=page) if isinstance(page, int) else web.json_response(page)


@pytest.fixture
async def api(tmp_path):
    api = Api(tmp_path)
    async with api.server:
        yield api
        for registry in api.registries:
            await registry.close()
