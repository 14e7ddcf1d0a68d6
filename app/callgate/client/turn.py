"""A model's turn: sending it, and what comes of it."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from callgate.client.exchange import Gateway
from callgate.client.following import Following
from callgate.client.results import CallError, Json, Result, answer_of
from callgate.client.upload import Upload


@dataclass
class Turn:
    format: str
    batch_id: str
    messages: list[Any]
    """To append to the conversation: the assistant's turn, then each call's result."""
    results: list[Result]
    """In call order."""
    uncertain: list[Result]
    """The writes that failed but may have run."""
    pending: list[Json]
    """Calls left to the caller. Each has an error in `messages` until it gets its `answer`."""
    unhandled: list[Json]
    stop_reason: str | None
    error: CallError | None
    """Why the turn was not whole, if it was not."""

    def answer(self, id: str, result: Any = None, *, error: CallError | None = None) -> None:
        """Give a pending call its result, or its error, in `messages` and in `results`."""
        call = next((call for call in self.pending if call["id"] == id), None)
        if call is None:
            raise ValueError(f"no call with the id {id!r} is pending")
        answer = Result(id, call["index"], call["name"], result, error, attempts=1)
        self._replace_stand_in(answer.index - len(self.results) - len(self.pending), answer)
        self.pending.remove(call)
        self.results = sorted([*self.results, answer], key=lambda it: it.index)
        if error and error.may_have_run:
            self.uncertain.append(answer)

    def _replace_stand_in(self, from_end: int, answer: Result) -> None:
        text, last = answer.text, self.messages[-1]
        match self.format:
            case "openai-chat":
                self.messages[from_end]["content"] = text
            case "openai-responses":
                self.messages[from_end]["output"] = text
            case "anthropic":
                block = last["content"][from_end]
                block["content"] = text
                if answer.ok:
                    del block["is_error"]
            case "gemini":
                last["parts"][from_end]["functionResponse"]["response"] = answer_of(answer).gemini_response()
            case "bedrock":
                block = last["content"][from_end]["toolResult"]
                block["content"] = [{"text": text if text.strip() else "(empty)"}]  # blank text is refused
                block.pop("status", None)  # only some models take it


class TurnExchange(Following):
    """Nothing reaches the caller before the end, so only the last try's results count."""

    def __init__(
        self,
        gateway: Gateway,
        context: Mapping[str, str],
        format: str,
        upload: Upload,
        content: Callable[[], Any],
        key: str | None,
        options: Json,
    ) -> None:
        super().__init__(gateway, f"/v1/turns/{format}", context, key, options)
        self._format = format
        self._upload = upload
        self._content = content

    def turn(self) -> Turn:
        """Raises what the provider's stream raised, which is the caller's to handle as it would without a gateway."""
        if self._upload.fault:
            raise self._upload.fault
        done, results = self.done, [self._results[index] for index in sorted(self._results)]
        if "messages" not in done:
            raise self._unreachable("each worker that took this turn was lost")
        if self._format == "bedrock":
            decode_blobs(done["messages"])
        uncertain = self._doubted.union(done["uncertain"])
        return Turn(
            self._format,
            self.batch_id,
            done["messages"],
            results,
            [result for result in results if result.id in uncertain and not result.ok],
            done["pending"],
            done["unhandled"],
            done["stop_reason"],
            CallError.of(done["error"]) if "error" in done else None,
        )

    def _post(self, options: Json) -> Json:
        content_type = "application/x-ndjson" if self._upload.is_stream else "application/json"
        request = self._request("POST", self._target[1], options, self._headers | {"Content-Type": content_type})
        return request | {"content": self._content()}

    def _can_resume(self) -> bool:
        return self._upload.is_complete and super()._can_resume()


def decode_blobs(messages: list[Json]) -> None:
    """boto3 takes bytes where the wire has base64."""
    for block in (block for message in messages for block in message["content"]):
        parts = [block, *block.get("toolResult", {}).get("content", [])]
        holders = [(part.get("image", {}).get("source", {}), "bytes") for part in parts]
        for holder, name in [*holders, (block.get("reasoningContent", {}), "redactedContent")]:
            if name in holder:
                holder[name] = base64.b64decode(holder[name])
