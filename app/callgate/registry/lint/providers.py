"""What a provider would refuse in a list of tools, and that `publish` cannot fit without losing its meaning."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from callgate.registry.lint.warnings import lists_of_tools
from callgate.registry.registry import Registry
from callgate.registry.schemas.dialects import DEFINITIONS, Schema, map_subschemas, resolve, walk
from callgate.registry.tool import Tool

_MAX_TOOLS = {"OpenAI": 128, "Gemini": 512}
_AZURE_DESCRIPTION_CHARS = 1024
_GEMINI_DEPTH = 32
_NAMES_SHOWN = 5


def provider_warnings(registry: Registry) -> Iterator[str]:
    for _, visible, whose in lists_of_tools(registry):
        yield from _about_count(len(visible), whose)
    yield from _about_tools(list(registry.tools.values()))


def _about_count(count: int, whose: str) -> Iterator[str]:
    for provider, most in _MAX_TOOLS.items():
        if count > most:
            yield (
                f"The list of tools{whose} has {count:,}, and {provider} takes at most {most} in a request. "
                "Narrow it with a backend's `include`, or a client's `tools`."
            )


def _about_tools(tools: Sequence[Tool]) -> Iterator[str]:
    """One warning for each kind of refusal, which names the tools."""
    rules = {
        f"Azure OpenAI, and older models of OpenAI, refuse a description of over {_AZURE_DESCRIPTION_CHARS:,} "
        "characters. Write a shorter `description`": _has_long_description,
        f"Gemini refuses a schema that nests over {_GEMINI_DEPTH} deep. Write a flatter `input_schema`": _is_deep,
        "Gemini refuses a schema that refers to itself through required properties alone. "
        "Write an `input_schema` in which one of them is optional": _has_required_cycle,
        "OpenAI, Anthropic and Gemini cannot follow a `$ref` to another document. "
        "Write an `input_schema` with its target under `$defs`": _refers_elsewhere,
    }
    for warning, applies in rules.items():
        if names := [f"`{tool.name}`" for tool in tools if applies(tool)]:
            more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
            yield f"{warning} for {', '.join(names[:_NAMES_SHOWN])}{more}."


def _has_long_description(tool: Tool) -> bool:
    return len(tool.published.description) > _AZURE_DESCRIPTION_CHARS


def _is_deep(tool: Tool) -> bool:
    def depth(schema: Schema) -> int:
        below = [0]
        map_subschemas(schema, lambda subschema: below.append(depth(subschema)))
        return 1 + max(below)

    return depth(tool.published.schema) > _GEMINI_DEPTH


def _refers_elsewhere(tool: Tool) -> bool:
    root = tool.published.schema
    return any("$ref" in schema and resolve(root, schema["$ref"]) is None for _, schema in walk(root))


def _has_required_cycle(tool: Tool) -> bool:
    root = tool.published.schema
    named = {f"#/{keyword}/{name}": it for keyword in DEFINITIONS for name, it in root.get(keyword, {}).items()}
    graph = {reference: set(_required_references(schema)) for reference, schema in (named | {"#": root}).items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def _required_references(schema: Any) -> Iterator[str]:
    """The references that lie behind no optional property and no array that may be empty."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield schema["$ref"]
    below = [schema.get("properties", {}).get(name) for name in schema.get("required", ())]
    below += (branch for keyword in ("allOf", "anyOf", "oneOf") for branch in schema.get(keyword, ()))
    if schema.get("minItems"):
        below.append(schema.get("items"))
    for subschema in below:
        yield from _required_references(subschema)
