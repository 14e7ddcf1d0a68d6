"""The `tool_calls` of OpenAI Chat: which call a streamed entry belongs to, as ids and indexes cannot be trusted."""

import json
from dataclasses import dataclass
from typing import Any

from callgate.formats.reader import Draft
from callgate.formats.values import Json, identifier, member

_SIGNATURES = ("extra_content", "thought_signature", "reasoning_opaque", "thinking_blocks", "provider_specific_fields")


@dataclass(slots=True)
class Entry:
    """A whole call, or a fragment of one."""

    index: int | None
    sent_id: str
    name: str
    arguments: Any
    freeform: bool
    signatures: Json

    @classmethod
    def of(cls, entry: Json) -> "Entry":
        index = None if entry.get("index") is None else member(entry, "index", int)
        function, custom = member(entry, "function", dict), member(entry, "custom", dict)
        # Some servers send both members, one of them blank.
        freeform = entry.get("type") == "custom" or (any(custom.values()) and not any(function.values()))
        body, arguments = (custom, member(custom, "input", str)) if freeform else (function, function.get("arguments"))
        return cls(index, identifier(entry, "id"), member(body, "name", str), arguments, freeform, signatures(entry))

    @property
    def text(self) -> str:
        if self.arguments is None or isinstance(self.arguments, str):
            return self.arguments or ""
        return json.dumps(self.arguments)


class Router:
    def __init__(self) -> None:
        self.latest: Draft | None = None
        self._by_index: dict[int, Draft] = {}
        self._by_id: dict[tuple[int | None, str], Draft] = {}

    def find(self, entry: Entry) -> Draft | None:
        """The call that an entry goes on with, or None if it begins one."""
        draft = self.latest if entry.index is None else self._by_index.get(entry.index)
        if entry.sent_id and (known := self._by_id.get((entry.index, entry.sent_id))):
            draft = known
        elif draft and entry.sent_id and entry.name and draft.sent_id and draft.name:
            return None
        return None if draft and _begins_another(entry, draft) else draft

    def note(self, entry: Entry, draft: Draft) -> None:
        self.latest = self._by_id[entry.index, entry.sent_id] = self._by_id[None, entry.sent_id] = draft
        if entry.index is not None:
            self._by_index[entry.index] = draft


def signatures(source: Json) -> Json:
    return {name: source[name] for name in _SIGNATURES if source.get(name)}


def _begins_another(entry: Entry, draft: Draft) -> bool:
    """Where neither id nor index tells two calls apart, a name that follows closed arguments still does."""
    if not (entry.name and draft.name and draft.arguments.is_closed()):
        return False
    if entry.name != draft.name:
        return True
    opens_object = entry.text.lstrip().startswith("{")
    return not entry.sent_id and opens_object and draft.arguments.text not in ("{}", entry.text)
