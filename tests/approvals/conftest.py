from tests.faults.conftest import proxy, redis, start_pair  # noqa: F401
from tests.writes.conftest import serve  # noqa: F401
