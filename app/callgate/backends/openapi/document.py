"""Reading an OpenAPI document into plain JSON values, and following references inside it."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from jsonpointer import JsonPointerException, resolve_pointer

from callgate import jsonio
from callgate.backends.imports import Unusable
from callgate.backends.openapi.yaml_reader import MAX_DEPTH, InvalidYaml, TooLarge, read_yaml

MAX_BYTES = 32 * 1024 * 1024
_MAX_HOPS = 32


class BadDocument(Exception):
    """The document as a whole cannot be used. The text is the cause and the fix."""


class Unreadable(BadDocument):
    """No document was there to read, which may be a temporary state of a server."""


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
                "`npx swagger2openapi --patch swagger.yaml -o openapi.yaml`"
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


def _read_yaml(data: bytes) -> Any:
    try:
        return read_yaml(data)
    except InvalidYaml as error:
        raise Unreadable(f"{error}. Correct it there") from None
    except TooLarge:
        cause = f"is too large with its aliases written out, or over {MAX_DEPTH} levels deep. Use $ref, not aliases"
        raise BadDocument(cause) from None
