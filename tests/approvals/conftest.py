from tests.faults.conftest import proxy, redis  # noqa: F401
from tests.writes.conftest import serve  # noqa: F401
