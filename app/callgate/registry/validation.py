"""Reading a call's arguments and checking them against a JSON Schema."""

from functools import partial
from itertools import islice
from typing import Any

import jsonschema_rs
from jsonpointer import escape

from callgate import jsonio
from callgate.model import Kind, Refused

_MAX_FAULTS = 20
_MAX_FAULT_CHARS = 300
_compile = partial(jsonschema_rs.validator_for, offline=True, validate_formats=False)


def read_arguments(arguments: Any) -> dict[str, Any]:
    if arguments is None or arguments == "":
        return {}
    try:
        if isinstance(arguments, str):
            arguments = jsonio.loads(arguments.encode())
    except ValueError as error:
        raise Refused(Kind.SCHEMA, f"The arguments are not valid JSON: {error}. Send one JSON object.") from None
    if not isinstance(arguments, dict):
        raise Refused(Kind.SCHEMA, "The arguments must be a JSON object, with one member for each parameter.")
    try:
        jsonio.dumps(arguments)
    except ValueError:
        raise Refused(Kind.SCHEMA, "The arguments hold a number too large for JSON, or nest too deeply.") from None
    return arguments


class Validator:
    def __init__(self, schema: dict[str, Any]) -> None:
        """Raises ValueError for a schema that cannot be used. A `$ref` fetches nothing, and `format` is only a hint."""
        try:
            self._validator = _compile(schema, pattern_options=jsonschema_rs.RegexOptions())
        except (ValueError, jsonschema_rs.ReferencingError):
            self._validator = _with_backtracking(schema)

    def check(self, arguments: dict[str, Any]) -> None:
        if self._validator.is_valid(arguments):
            return
        faults = [_describe(fault) for fault in islice(self._validator.iter_errors(arguments), _MAX_FAULTS + 1)]
        faults[_MAX_FAULTS:] = ["and more"] * (len(faults) > _MAX_FAULTS)
        raise Refused(Kind.SCHEMA, f"Invalid arguments. {'; '.join(faults)}")


def _with_backtracking(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Patterns with lookaround need an engine that is bounded rather than linear."""
    try:
        return _compile(schema, pattern_options=jsonschema_rs.FancyRegexOptions())
    except jsonschema_rs.ValidationError as error:
        raise ValueError(_describe(error)) from error
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(str(error)) from error


def _describe(fault: jsonschema_rs.ValidationError) -> str:
    text = f"/{'/'.join(escape(str(step)) for step in fault.instance_path)}: {fault.message}"
    half = _MAX_FAULT_CHARS // 2  # the place comes first and the cause last; a long value lies between them
    return text if len(text) <= _MAX_FAULT_CHARS else f"{text[:half]}…{text[-half:]}"
