"""A function's parameters: which of them the model fills, their schema, and the conversion of JSON to their types."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from inspect import Parameter
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator

from callgate import jsonio
from callgate.backends.python.typed_dicts import with_usable_typed_dicts
from callgate.context import CallContext
from callgate.model import Kind, Refused

_MAX_FAULTS = 20
_MAX_FAULT_CHARS = 300
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "deque", "dict", "frozendict", "ordered-dict", "counter")
_OWN_NAMES = {"callgate": SimpleNamespace(CallContext=CallContext), "CallContext": CallContext}
"""Known in a type hint even if the module imports them only under `TYPE_CHECKING`."""
_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # hints are evaluated when they are read, and one unknown name would fail them all
    from annotationlib import Format

    _UNEVALUATED["annotation_format"] = Format.FORWARDREF


class Signature:
    """How a tool's arguments become the keyword arguments of its function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises whatever pydantic or a type hint raises, if JSON cannot fill the parameters."""
        *partials, innermost = _layers(function)
        inner = inspect.unwrap(innermost)
        self.description = next(filter(None, (vars(it).get("__doc__") for it in partials)), inspect.getdoc(inner))
        # What a partial has bound may be a connection or a secret, so it is neither shown nor open to change.
        bound = {name for partial in partials for name in partial.keywords}
        leading = [value for partial in reversed(partials) for value in partial.args]
        declared = inspect.signature(functools.partial(innermost, *leading), **_UNEVALUATED).parameters.values()
        parameters = [_with_resolved_hint(it, inner) for it in declared if it.name not in bound]
        self.context_names = [it.name for it in parameters if CallContext in _alternatives(it.annotation)]
        self._hidden = bound.union(self.context_names)
        if any(it.kind is Parameter.POSITIONAL_ONLY for it in parameters):
            raise TypeError("one of them cannot be passed by name")
        adapter = _adapter([_taking_its_default(it) for it in parameters if it.name not in self._hidden])
        self.schema = adapter.json_schema(schema_generator=_SchemaGenerator)
        if self.schema.get("type") != "object":
            raise TypeError("one of them cannot be passed by name")
        # A model's own validator was built without `fail_fast`, so it must not be reused.
        self._validator = SchemaValidator(_failing_fast(adapter.core_schema), _use_prebuilt=False)

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Fresh values of the hinted types. Raises `Refused`, or whatever a validator in a type hint raises."""
        if taken := self._hidden.intersection(arguments):  # `**kwargs` would let them through
            raise Refused(Kind.SCHEMA, f"Invalid arguments. /{min(taken)}: This is not an argument of the tool")
        try:
            converted: dict[str, Any] = self._validator.validate_json(jsonio.dumps(arguments))
        except ValidationError as error:
            faults = error.errors(include_url=False, include_context=False, include_input=False)[:_MAX_FAULTS]
            texts = (f"/{'/'.join(map(str, it['loc']))}: {it['msg']}"[:_MAX_FAULT_CHARS] for it in faults)
            raise Refused(Kind.SCHEMA, f"Invalid arguments. {'; '.join(texts)}") from None
        return converted


class _SchemaGenerator(GenerateJsonSchema):
    def arguments_schema(self, schema: Any) -> dict[str, Any]:
        """With `**options: Unpack[Options]`, pydantic would describe each further argument as a whole `Options`."""
        described = super().arguments_schema(schema)
        if schema.get("var_kwargs_mode") == "unpacked-typed-dict":
            unpacked = self.resolve_ref_schema(described.pop("additionalProperties"))
            described["properties"] |= unpacked["properties"]
            described["required"] = [*described.get("required", ()), *unpacked.get("required", ())]
        return described


def _layers(function: Any) -> Iterator[Any]:
    """Each `functools.partial` around a function, from the outside in, and then the function itself."""
    while _is_partial(partial := inspect.unwrap(function, stop=_is_partial)):
        yield partial
        function = partial.func
    yield function


def _is_partial(function: Any) -> bool:
    return isinstance(function, functools.partial)


def _with_resolved_hint(parameter: Parameter, function: Any) -> Parameter:
    """Hints are resolved one by one, since the return hint is not needed and may name what is not imported."""
    if parameter.annotation is Parameter.empty:
        return parameter
    names = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
    type_parameters = {it.__name__: it for it in getattr(function, "__type_params__", ())}
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    hints = typing.get_type_hints(holder, _OWN_NAMES | names, type_parameters, include_extras=True)
    return parameter.replace(annotation=with_usable_typed_dicts(hints["hint"]))


def _alternatives(hint: Any) -> list[Any]:
    """The types of a union, or the one type, without `Annotated`."""
    if get_origin(hint) is Annotated:
        return _alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [alternative for part in get_args(hint) for alternative in _alternatives(part)]
    return [hint]


def _taking_its_default(parameter: Parameter) -> Parameter:
    """`note: str = None` is meant as `str | None`, and its schema shows null as the default, so it must take null."""
    hint, default = parameter.annotation, parameter.default
    if (default.default if isinstance(default, FieldInfo) else default) is not None:
        return parameter
    if any(it in (Parameter.empty, Any, object, NoneType) for it in _alternatives(hint)):
        return parameter
    # A Field describes the whole parameter. Validators stay with the type, and so are never given None.
    bare, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
    fields = [note for note in notes if isinstance(note, FieldInfo)]
    rest = [note for note in notes if not isinstance(note, FieldInfo)]
    return parameter.replace(annotation=_annotated(_annotated(bare, rest) | None, fields))


def _annotated(hint: Any, notes: list[Any]) -> Any:
    return Annotated[hint, *notes] if notes else hint


def _adapter(parameters: list[Parameter]) -> TypeAdapter[Any]:
    """Validates a call of a function with these parameters, which only returns them."""

    def capture(**converted: Any) -> dict[str, Any]:
        return converted

    capture.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    capture.__annotations__ = {it.name: it.annotation for it in parameters if it.annotation is not Parameter.empty}
    return TypeAdapter(capture)  # type: ignore[arg-type]


def _failing_fast(node: Any) -> Any:
    """A copy of a core schema in which each collection stops at its first invalid item.

    Otherwise pydantic builds an error for every item, at many times the cost of a valid one.
    """
    if type(node) in (list, tuple):
        return type(node)(map(_failing_fast, node))
    if type(node) is not dict:
        return node
    is_schema = isinstance(node.get("type"), str)  # and not a table of fields, one of which may be named `default`
    users_values = ("default", "expected", "members", "metadata", "custom_error_context") if is_schema else ()
    copy = {key: value if key in users_values else _failing_fast(value) for key, value in node.items()}
    return copy | {"fail_fast": True} if is_schema and node["type"] in _COLLECTIONS else copy
