"""Whether the standard OTEL_* variables ask for traces. Unless they do, no tracing code is loaded or run."""

import contextlib
import os
from collections.abc import AsyncIterator

from callgate.config import ConfigError
from callgate.dispatch import Observers

_PROTOCOL = "http/protobuf"


@contextlib.asynccontextmanager
async def tracing(observers: Observers) -> AsyncIterator[None]:
    """Trace the batches that open meanwhile, and send what is left at the end. Raises `ConfigError`."""
    if not _is_asked_for():
        yield
        return
    try:
        from callgate.telemetry.traces import Traces  # the SDK reads some variables as it is imported

        traces = Traces()
    except ValueError as error:
        raise ConfigError([f"OTEL_*: {str(error).rstrip('.')}. Correct the variable, or unset it"]) from None
    observers.add(traces, spans=traces)
    try:
        yield
    finally:
        await traces.close()


def _is_asked_for() -> bool:
    has_endpoint = _setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or _setting("OTEL_EXPORTER_OTLP_ENDPOINT")
    exporter = _setting("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporter == "none" or _setting("OTEL_SDK_DISABLED") == "true":
        return False
    if exporter != "otlp":
        raise ConfigError([f"OTEL_TRACES_EXPORTER: {exporter!r} is not supported. Set it to otlp or none"])
    own = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    variable = own if _setting(own) else "OTEL_EXPORTER_OTLP_PROTOCOL"
    if (protocol := _setting(variable)) not in ("", _PROTOCOL):
        fix = f"Set it to {_PROTOCOL}, with the collector's HTTP port (usually 4318) in the endpoint"
        raise ConfigError([f"{variable}: {protocol!r} is not supported. {fix}"])
    return True


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
