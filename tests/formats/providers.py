"""Writes a turn as each provider streams it: signed reasoning, some text, then the calls, each in two fragments."""

import json

SIGNATURE = "c2lnbmVk"
THOUGHT, TEXT = "Looking it up.", "Un instant…"


def stream(format, *calls):
    """Each call is an id, a name and its arguments."""
    return _WRITERS[format](calls)


def chunk(*entries, finish=None, **delta):
    choice = {"index": 0, "delta": delta | ({"tool_calls": list(entries)} if entries else {}), "finish_reason": finish}
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def entry(index=None, id=None, name=None, arguments=None):
    """One of a chunk's `tool_calls`. Arguments that are an object are written as JSON."""
    arguments = json.dumps(arguments) if isinstance(arguments, dict) else arguments
    fields = {"index": index, "id": id, "type": name and "function", "function": _given(name=name, arguments=arguments)}
    return _given(**fields)


def _given(**fields):
    return {name: value for name, value in fields.items() if value is not None}


def _halves(arguments):
    text = json.dumps(arguments, ensure_ascii=False)
    return text[: len(text) // 2], text[len(text) // 2 :]


def _openai_chat(calls):
    events = [chunk(role="assistant", reasoning_content=THOUGHT), chunk(content=TEXT[:3]), chunk(content=TEXT[3:])]
    for index, (id, name, arguments) in enumerate(calls):
        events += [chunk(entry(index, id, name, ""))]
        events += [chunk(entry(index, arguments=half)) for half in _halves(arguments)]
    return [*events, chunk(finish="tool_calls" if calls else "stop")]


def _openai_responses(calls):
    part = {"type": "output_text", "text": TEXT, "annotations": []}
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE},
        {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]},
    ]
    for id, name, arguments in calls:
        call = {"id": f"fc_{id}", "call_id": id, "name": name, "arguments": "".join(_halves(arguments))}
        items.append({"type": "function_call", "status": "completed", **call})
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "tools": [], "output": []}
    events = [{"type": "response.created", "response": response | {"status": "in_progress"}}]
    for index, item in enumerate(items):
        at, is_call = {"output_index": index, "item_id": item["id"]}, "call_id" in item
        begun = item | ({"arguments": "", "status": "in_progress"} if is_call else {})
        events.append({"type": "response.output_item.added", "output_index": index, "item": begun})
        if is_call:
            for half in _halves(json.loads(item["arguments"])):
                events.append({"type": "response.function_call_arguments.delta", "delta": half, **at})
            events.append({"type": "response.function_call_arguments.done", "arguments": item["arguments"], **at})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": response | {"status": "completed", "output": items}})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _anthropic(calls):
    thinking = [{"type": "thinking_delta", "thinking": THOUGHT}, {"type": "signature_delta", "signature": SIGNATURE}]
    blocks = [
        ({"type": "thinking", "thinking": "", "signature": ""}, thinking),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in (TEXT[:3], TEXT[3:])]),
    ]
    for id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": message}]
    for index, (block, deltas) in enumerate(blocks):
        events += [{"type": "content_block_start", "index": index, "content_block": block}]
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    return [*events, {"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]


def _gemini(calls):
    parts = [{"text": THOUGHT, "thought": True}, {"text": TEXT[:3]}, {"text": TEXT[3:]}]
    for index, (id, name, arguments) in enumerate(calls):
        signed = {} if index else {"thoughtSignature": SIGNATURE}
        parts.append({"functionCall": {"id": id, "name": name, "args": arguments}, **signed})
    candidates = [{"content": {"role": "model", "parts": [part]}} for part in parts] + [{"finishReason": "STOP"}]
    return [{"responseId": "r1", "candidates": [candidate]} for candidate in candidates]


def _bedrock(calls):
    blocks = [
        (None, [{"reasoningContent": {"text": THOUGHT}}, {"reasoningContent": {"signature": SIGNATURE}}]),
        (None, [{"text": TEXT[:3]}, {"text": TEXT[3:]}]),
    ]
    for id, name, arguments in calls:
        deltas = [{"toolUse": {"input": half}} for half in _halves(arguments)]
        blocks.append(({"toolUse": {"toolUseId": id, "name": name}}, deltas))
    events = [{"messageStart": {"role": "assistant"}}]
    for index, (start, deltas) in enumerate(blocks):
        at = {"contentBlockIndex": index}
        events += [{"contentBlockStart": at | {"start": start}}] if start else []
        events += [{"contentBlockDelta": at | {"delta": delta}} for delta in deltas] + [{"contentBlockStop": at}]
    return [*events, {"messageStop": {"stopReason": "tool_use" if calls else "end_turn"}}]


_WRITERS = {
    "openai-chat": _openai_chat,
    "openai-responses": _openai_responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "bedrock": _bedrock,
}
