import pytest

from tests.jobs.backend import JobBackend


@pytest.fixture
async def jobs(stack):
    return await stack.enter_async_context(JobBackend())
