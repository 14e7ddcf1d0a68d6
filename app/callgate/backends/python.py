"""`type: python`: functions of a module, run in the worker's own process."""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from callgate import jsonio
from callgate.backends.base import (
    Attempt,
    Backend,
    Catalog,
    Operation,
    Send,
    Withdrawn,
    at_arms_length,
    failure,
    too_large,
)
from callgate.config import Config
from callgate.config.backends import PythonConfig, ToolConfig
from callgate.errors import ToolError, TransientError
from callgate.model import Kind, Outcome, Refused


class PythonBackend(Backend):
    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        section = config.backends[name]
        assert isinstance(section, PythonConfig)
        try:
            module = _import(section.module, config.source.folder)
        except (Exception, SystemExit) as error:
            cause = f"cannot be imported: {error} ({_origin(error)}). {_fix_for(section.module, error)}"
            raise config.source.error(("backends", name, "module"), cause) from error
        self._threads = asyncio.Semaphore(section.threads)
        self._catalog = Catalog([self._operation(module, name, tool) for name, tool in section.tools.items()])

    def catalog(self) -> Catalog:
        return self._catalog

    def _operation(self, module: ModuleType, name: str, tool: ToolConfig) -> Operation:
        place = ("backends", self.name, "tools", name)
        function = getattr(module, name, None)
        if not callable(function):
            raise self.config.source.error(place, "is not a function of that module. Define it, or correct the name")
        try:
            signature = _Signature(function)
        except Exception as error:
            cause = f"has parameters that JSON cannot fill: {str(error).splitlines()[0]}. Change its type hints"
            raise self.config.source.error(place, cause) from error

        def prepare(arguments: dict[str, Any], _: Mapping[str, str]) -> Send:
            signature.convert(arguments)
            return functools.partial(at_arms_length, functools.partial(self._send, function, signature, arguments))

        description = tool.description or inspect.getdoc(function) or ""
        return Operation(name, description, tool.input_schema or signature.schema, prepare, tool)

    async def _send(
        self, function: Callable[..., Any], signature: "_Signature", arguments: dict[str, Any], attempt: Attempt
    ) -> Outcome:
        call = functools.partial(function, **signature.convert(arguments))  # a fresh copy: tools may change theirs
        try:
            value = await self._run(call, attempt)
        except Withdrawn:
            return failure(Kind.CANCELLED, "The call was withdrawn before it began.", may_have_run=False)
        except (ToolError, TransientError) as error:
            kind = Kind.TOOL_ERROR if isinstance(error, ToolError) else Kind.TRANSIENT
            return failure(kind, str(error) or "The tool gave no reason.", may_have_run=error.may_have_run)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and _is_cancelled():
                raise
            message = f"The tool crashed with {type(error).__name__}."
            return failure(Kind.INTERNAL, message, may_have_run=True, cause=_origin(error))
        try:
            result = jsonio.dumps(value)
        except ValueError:
            return failure(Kind.INTERNAL, "The tool's answer cannot be written as JSON.", may_have_run=True)
        limit = self.config.limits.max_result_bytes
        return too_large(limit) if len(result) > limit else Outcome(result)

    async def _run(self, call: Callable[[], Any], attempt: Attempt) -> Any:
        """The function's value. A generator is read to its end, and gives a list."""
        if inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call):
            attempt.mark_sent()
            value = call()
        else:
            value = await self._in_thread(call, attempt)
        if inspect.iscoroutine(value) and _is_cancelled():  # a plain wrapper made it while the gateway hung up
            value.close()
            raise asyncio.CancelledError
        if inspect.isawaitable(value):
            value = await value
        if inspect.isasyncgen(value):
            return [item async for item in value]
        return await self._in_thread(lambda: value, attempt) if inspect.isgenerator(value) else value

    async def _in_thread(self, call: Callable[[], Any], attempt: Attempt) -> Any:
        """Wait for a free thread, and run `call` in it. The thread is a daemon, so it cannot hold up an exit.

        Only the wait can be cancelled. A thread cannot be stopped, so once it runs, cancellation is ignored: the task
        stays open, which keeps the attempt's limits held, and it ends with what the function really did.
        """
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def work() -> None:
            value, raised = None, None
            try:
                value = call()
                if inspect.isgenerator(value):  # its body runs only now, and may block
                    value = list(value)
            except BaseException as error:
                raised = error
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set_result, (value, raised))

        attempt.is_queued = True
        async with self._threads:
            attempt.is_queued = False
            attempt.mark_sent()
            threading.Thread(target=work, name=f"callgate-{self.name}", daemon=True).start()
            while not ended.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(ended)
        value, raised = ended.result()
        if raised:
            raise raised
        return value


def _is_cancelled() -> bool:
    """Whether the gateway has hung up on this attempt. A tool can also raise `CancelledError` by itself."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class _Signature:
    """A function's parameters: their schema, and the conversion of JSON to what their type hints name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def capture(**converted: Any) -> dict[str, Any]:
            return converted

        self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(capture)  # type: ignore[arg-type]
        self.schema = self._adapter.json_schema()
        if self.schema.get("type") != "object":
            raise TypeError("one of them cannot be passed by name")

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._adapter.validate_json(jsonio.dumps(arguments))
        except ValidationError as error:
            faults = (f"/{'/'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:20])
            raise Refused(Kind.SCHEMA, f"Invalid arguments. {'; '.join(faults)}") from None
        except ToolError as error:  # a type hint may bring validators, which are the tool's own code
            raise Refused(Kind.TOOL_ERROR, str(error)) from None
        except Exception as error:
            raise Refused(Kind.INTERNAL, f"The tool crashed with {type(error).__name__} on its arguments.") from None


def _import(name: str, folder: Path) -> ModuleType:
    """A file beside the configuration wins, but never hides an installed module (`email`, say) from other code."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    beside = folder / f"{name}.py"
    if not beside.is_file() or ((found := importlib.util.find_spec(name)) and found.origin == str(beside)):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"callgate_tools_{name}", beside)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _fix_for(module: str, error: BaseException) -> str:
    if module.endswith(".py"):
        return "Name it as `import` does, without .py"
    if isinstance(error, ModuleNotFoundError):
        return "Put it beside this file, or install it"
    return "Correct the module"


def _origin(error: BaseException) -> str:
    """An exception's type and line. Its text is left out, as it may hold arguments."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if frame.filename.startswith("<") else f" at {Path(frame.filename).name}:{frame.lineno}"
    return type(error).__name__ + place
