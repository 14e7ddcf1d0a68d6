import pytest


@pytest.fixture
def serve(start, backend, on_each_store):
    """`await serve(tools, **settings)` gives a gateway on the counting backend, with each store in turn."""

    async def serve(tools, section=None, **settings):
        return await start(backends=backend.config(tools, **section or {}), **on_each_store | settings)

    return serve
