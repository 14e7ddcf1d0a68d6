"""Reading an OpenAPI document into plain JSON values, and following references inside it."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from jsonpointer import JsonPointerException, resolve_pointer
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from callgate import jsonio
from callgate.backends.imports import Unusable
from callgate.formats.values import fix_surrogates

MAX_BYTES = 32 * 1024 * 1024
_MAX_DEPTH = 200
_MAX_VALUES = 2_000_000
_MAX_HOPS = 32
_TOO_MUCH = f"is too large with its aliases written out, or over {_MAX_DEPTH} levels deep. Use $ref, not aliases"


class BadDocument(Exception):
    """The document as a whole cannot be used. The text is the cause and the fix."""


class Unreadable(BadDocument):
    """No document was there to read, which may be a passing state of a server."""


class Document:
    def __init__(self, data: bytes, *, is_json: bool) -> None:
        if len(data) > MAX_BYTES:
            raise BadDocument(f"is over {MAX_BYTES >> 20} MiB. Cut it down to the operations that you need")
        root = _read_json(data) if is_json else _read_yaml(data)
        if not isinstance(root, dict) or not root.keys() & {"openapi", "swagger"}:
            raise Unreadable("is not an OpenAPI document: it has no `openapi` version. Name the document itself")
        if "openapi" not in root:
            raise BadDocument(
                "is Swagger 2.0, which is not supported. Convert it to OpenAPI 3: "
                "`npx swagger2openapi swagger.yaml -o openapi.yaml`"
            )
        version = ".".join(str(root["openapi"]).split(".")[:2])
        if version not in ("3.0", "3.1"):
            raise BadDocument(f"is OpenAPI {version[:20]!r}, which is not supported. Convert it to 3.0 or 3.1")
        if not isinstance(root.setdefault("paths", {}), dict):
            raise BadDocument("has `paths` that is not an object. Correct it there")
        self.root: dict[str, Any] = root

    def target(self, reference: Any) -> Any:
        """What a `$ref` points at. Nothing is ever fetched."""
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise Unusable(f"refers to {reference!r}, and only #/ pointers are followed. Bundle the document into one")
        try:
            return resolve_pointer(self.root, unquote(reference[1:]))
        except JsonPointerException:
            raise Unusable(f"refers to {reference!r}, which is not in the document") from None

    def resolve(self, node: Any) -> Any:
        """The node at the end of a chain of references, under what stands beside each of them."""
        for _ in range(_MAX_HOPS):
            if not isinstance(node, dict) or "$ref" not in node:
                return node
            target, beside = self.target(node["$ref"]), {key: node[key] for key in node if key != "$ref"}
            node = target | beside if isinstance(target, dict) else target
        raise Unusable(f"has references that form a loop, or a chain of over {_MAX_HOPS}")

    def section(self, node: Any, what: str) -> dict[str, Any]:
        """The object that `node` is or refers to."""
        if not isinstance(found := self.resolve(node), dict):
            raise Unusable(f"has {what} that is not an object")
        return found

    def parts(self, schema: Any, *keywords: str) -> Iterator[dict[str, Any]]:
        """A schema, and at any depth those that it is made of under these keywords, such as `allOf`."""
        nodes, seen = [schema], set[int]()
        for node in nodes:  # grows as it is read
            if id(node) not in seen and isinstance(part := self.resolve(node), dict):
                seen.add(id(node))
                yield part
                nodes += (it for keyword in keywords if isinstance(part.get(keyword), list) for it in part[keyword])


def _read_json(data: bytes) -> Any:
    try:
        return jsonio.loads(data)
    except ValueError as error:
        raise Unreadable(f"is not valid JSON: {error}. Correct it there") from None


class _Constructor(SafeConstructor):
    """To YAML 1.2, `2024-01-01`, `18_24`, `0b1` and `=` are text."""

    _merged = 0

    def flatten_mapping(self, node: Any) -> None:
        """Each `<<` of two aliases may double a mapping before there is any value to count."""
        super().flatten_mapping(node)
        self._merged += len(node.merge or ())
        if self._merged > _MAX_VALUES // 10:
            raise BadDocument(_TOO_MUCH)

    def construct_text(self, node: Any) -> str:
        """JSON and Java's writers escape an emoji as two surrogates, which the parser leaves apart."""
        return fix_surrogates(self.construct_yaml_str(node), "replace")

    def construct_number(self, node: Any) -> Any:
        if "_" in node.value or "0b" in node.value[:3]:
            return self.construct_text(node)
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


for _tag in ("str", "timestamp", "value", "binary", "merge"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_text)
for _tag in ("int", "float"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_number)


def _read_yaml(data: bytes) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.max_depth = _MAX_DEPTH
    try:
        return _Expansion().apply(yaml.load(data))
    except MarkedYAMLError as error:
        cause = str(error.problem).partition(" with value ")[0]
        raise Unreadable(f"is not valid YAML: line {error.problem_mark.line + 1}: {cause}. Correct it there") from None
    except ReaderError as error:
        cause = f"position {error.position + 1}: {str(error).splitlines()[0]}"
        raise Unreadable(f"is not valid YAML in UTF-8: {cause}. Correct it there") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise Unreadable(f"is not valid YAML: {str(error).splitlines()[0]}. Correct it there") from None


class _Expansion:
    """Makes keys text and writes aliases out, which can make a small file enormous or endless."""

    def __init__(self) -> None:
        self._values = 0

    def apply(self, node: Any, depth: int = 0) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise BadDocument(_TOO_MUCH)
        if isinstance(node, dict):
            return {jsonio.as_text(key): self.apply(value, depth + 1) for key, value in node.items()}
        if isinstance(node, list):
            return [self.apply(item, depth + 1) for item in node]
        return node
