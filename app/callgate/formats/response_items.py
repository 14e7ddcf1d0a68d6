"""One item of an OpenAI Responses turn, and how it and its answer go into the next request."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from callgate.formats.reader import Draft
from callgate.formats.values import Json, stated
from callgate.rendering.answers import Answer

ARGUMENTS = {"function_call": "arguments", "custom_tool_call": "input"}
"""The kinds of item that are calls to run, and the member that holds their arguments."""
FOR_THE_CALLER = {"apply_patch_call", "local_shell_call", "computer_call", "mcp_approval_request"}


@dataclass(eq=False)
class Item:
    kind: str
    call_id: str
    fields: Json
    rank: int
    draft: Draft | None = None
    done: bool = False
    text: list[str] = field(default_factory=list)

    def needs_caller(self, answered: Collection[str]) -> bool:
        if self.kind == "shell_call":
            environment = self.fields.get("environment")
            hosted = isinstance(environment, dict) and environment.get("type", "local") != "local"
            return not hosted and self.call_id not in answered
        return self.kind in FOR_THE_CALLER or (self.kind.endswith("_call") and self.fields.get("execution") == "client")

    def as_sent(self) -> Json:
        """Without what the SDK adds when it parses a response."""
        fields = stated(self.fields, "parsed_arguments")
        if isinstance(content := fields.get("content"), list):
            fields["content"] = [stated(part, "parsed") if isinstance(part, dict) else part for part in content]
        return fields

    def replay(self) -> Json | None:
        if draft := self.draft:
            call = {"call_id": draft.taken.id, "name": draft.replayed_name, ARGUMENTS[self.kind]: draft.replayed_text()}
            return self.as_sent() | call
        if self.done:
            return self.as_sent()
        if text := "".join(self.text):
            content = [{"type": "output_text", "text": text, "annotations": []}]
            return self.as_sent() | {"status": "incomplete", "content": content}
        return None

    def output(self, answer: Answer) -> Json:
        assert self.draft
        output: Any = answer.text
        if answer.images:
            output = [{"type": "input_text", "text": answer.text}] if answer.text else []
            for image in answer.images:
                url = f"data:{image.media_type};base64,{image.base64}"
                output.append({"type": "input_image", "image_url": url, "detail": "auto"})
        echoed = ("caller", "namespace") if self.kind == "function_call" else ("caller",)
        extra = {name: self.fields[name] for name in echoed if name in self.fields}
        return {"type": f"{self.kind}_output", "call_id": self.draft.taken.id, "output": output, **extra}
