"""Letting a tool's hints use `typing.TypedDict` on Python 3.11, where pydantic takes only that of typing_extensions.

Each such class is given pydantic's hook for custom types, which points to an equal class of the accepted kind. A hook
is used because the class may lie anywhere, such as in a field of a dataclass, where it could not be replaced.
"""

import dataclasses
import sys
import types
import typing
from typing import Any, Generic, Unpack, get_args, get_origin

import typing_extensions

_HOOK = "__get_pydantic_core_schema__"
_COPIED = ("__annotations__", "__doc__", "__module__", "__qualname__", "__required_keys__", "__pydantic_config__")


def with_usable_typed_dicts(hint: Any) -> Any:
    """The hint to give pydantic in place of this one."""
    if sys.version_info >= (3, 12):
        return hint
    _add_hooks(hint, set())
    if get_origin(hint) in (Unpack, typing_extensions.Unpack) and typing.is_typeddict(get_args(hint)[0]):
        return Unpack[_equal_to(get_args(hint)[0])]  # for `**kwargs`, pydantic does not look for a hook
    return hint


def _add_hooks(hint: Any, seen: set[type]) -> None:
    for part in get_args(hint):
        _add_hooks(part, seen)
    kind = get_origin(hint) or hint
    if not isinstance(kind, type) or kind in seen:
        return
    seen.add(kind)
    if typing.is_typeddict(kind) and not hasattr(kind, _HOOK):
        _add_hook(kind)
    if typing_extensions.is_typeddict(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        try:
            fields = typing.get_type_hints(kind)
        except NameError:  # pydantic may know the name, and reports it otherwise
            fields = kind.__annotations__
        for field in fields.values():
            _add_hooks(field, seen)


def _add_hook(kind: type) -> None:
    equal = _equal_to(kind)

    def schema(hint: Any, handler: Any) -> Any:
        return handler.generate_schema(equal[get_args(hint)] if get_args(hint) else equal)

    setattr(kind, _HOOK, staticmethod(schema))


def _equal_to(kind: type) -> Any:
    variables = getattr(kind, "__parameters__", ())
    generic = [Generic[variables]] if variables else []  # type: ignore[index]
    equal = types.new_class(kind.__name__, (typing_extensions.TypedDict, *generic))
    for name in _COPIED:
        if hasattr(kind, name):
            setattr(equal, name, getattr(kind, name))
    return equal
