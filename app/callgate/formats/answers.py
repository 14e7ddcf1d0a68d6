"""A call's outcome as a model is to read it: text of a bounded length, and images."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from callgate.model import Outcome


class Image(NamedTuple):
    media_type: str
    base64: str


class Room(NamedTuple):
    """How many characters of results a turn's messages may hold."""

    each: int
    together: int


@dataclass
class Answer:
    text: str
    is_error: bool = False
    images: list[Image] = field(default_factory=list)
    is_json: bool = False
    """Whether `text` is the JSON of a result that is no string."""

    @classmethod
    def of(cls, outcome: Outcome, image_types: Collection[str]) -> "Answer":
        if error := outcome.error:
            doubt = ", and the call may have taken effect" if error.may_have_run else ""
            answer = cls(f"Error ({error.kind}{doubt}): {error.message}", is_error=True)
        elif outcome.result.lstrip().startswith(b'"'):
            answer = cls(json.loads(outcome.result))
        else:
            answer = cls(outcome.result.decode(), is_json=True)
        notes = []
        for block in json.loads(outcome.content or b"[]"):
            if block["type"] == "image" and str(block.get("mimeType")) in image_types and "data" in block and not error:
                answer.images.append(Image(block["mimeType"], block["data"]))
            elif block["type"] != "text":
                notes.append(_describe(block))
        if notes:
            answer.reword("\n".join(filter(None, [answer.text, *notes])))
        return answer

    @property
    def value(self) -> Any:
        return json.loads(self.text) if self.is_json else self.text

    def reword(self, text: str) -> None:
        self.text, self.is_json = text, False


def shorten(answers: Sequence[Answer], room: Room) -> None:
    """Cut each text that is too long, and then the longest ones, evenly, until all fit."""
    left = room.together
    for done, answer in enumerate(sorted(answers, key=lambda it: len(it.text))):
        share = min(room.each, left // (len(answers) - done))
        left -= min(share, len(answer.text))
        if len(answer.text) > share:
            notice = f"\n[cut: the result has {len(answer.text)} characters]"
            answer.reword(answer.text[: max(0, share - len(notice))] + notice)


def _describe(block: dict[str, Any]) -> str:
    """An MCP content block that cannot be passed on as it is."""
    resource = block["resource"] if isinstance(block.get("resource"), dict) else block
    if "text" in resource:
        return str(resource["text"])
    if block["type"] == "resource_link":
        return f"[link: {block.get('uri')}]"
    return f"[{block['type']} left out: {resource.get('mimeType') or 'unknown type'}]"
