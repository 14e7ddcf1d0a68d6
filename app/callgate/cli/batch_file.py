"""The file that `callgate call` sends. The gateway validates its calls; this checks only what the client needs."""

import contextlib
import sys
from typing import Any, cast, get_type_hints

from callgate import jsonio
from callgate.client.base import BatchOptions
from callgate.terminal.text import CommandError

_MAX_BYTES = 64 * 1024 * 1024
_OPTIONS = get_type_hints(BatchOptions)


def read_batch(file: str) -> tuple[list[dict[str, Any]], BatchOptions]:
    """The body of a batch, or its list of calls alone. Raises `CommandError`."""
    name = "standard input" if file == "-" else file
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as source:
            data = source.read(_MAX_BYTES + 1)
    except OSError as error:
        raise CommandError(f"{name}: cannot be read: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise CommandError(f"{name}: is over the limit of {_MAX_BYTES:,} bytes. Split the batch")
    try:
        document = jsonio.loads(data)
    except ValueError as error:
        raise CommandError(f"{name}: is not JSON in UTF-8: {error}") from None

    options = document if isinstance(document, dict) else {"calls": document}
    if not isinstance(calls := options.pop("calls", None), list):
        raise CommandError(f'{name}: holds no list of calls. Write {{"calls": [{{"id": …, "name": …}}]}}')
    for index, call in enumerate(calls):
        if not isinstance(call, dict):
            raise CommandError(f"{name}: calls[{index}]: must be an object with `id`, `name` and `arguments`")
    for option, value in options.items():
        if option not in _OPTIONS:
            raise CommandError(f"{name}: {option}: is no option of a batch. Use one of: {', '.join(_OPTIONS)}")
        if isinstance(value, float) and value.is_integer():
            value = options[option] = int(value)
        if value is not None and not isinstance(value, _OPTIONS[option]):
            raise CommandError(f"{name}: {option}: cannot be {repr(value)[:40]}. Check its type")
    return calls, cast(BatchOptions, options)
