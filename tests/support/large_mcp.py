"""An MCP server with one tool, `export`, which gives a text of `size` characters. Run as a program, it uses stdio."""

import json
import queue
import sys
import threading
import time

_PIECE = 256 * 1024
_RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "large", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "export", "inputSchema": {"type": "object"}}]},
}


def delay_s(message):
    return message.get("params", {}).get("arguments", {}).get("after_ms", 0) / 1000


def answer(message):
    """In pieces, so that the server itself holds little."""
    yield b'{"jsonrpc":"2.0","id":%s,' % json.dumps(message["id"]).encode()
    if message["method"] == "tools/call":
        size = message["params"]["arguments"]["size"]
        yield b'"result":{"content":[{"type":"text","text":"'
        yield from (b"x" * min(_PIECE, size - start) for start in range(0, size, _PIECE))
        yield b'"}]}}\n'
    elif message["method"] in _RESULTS:
        yield b'"result":%s}\n' % json.dumps(_RESULTS[message["method"]]).encode()
    else:
        yield b'"error":{"code":-32601,"message":"no such method"}}\n'


def _write_answers(requests):
    while True:
        due, message = requests.get()
        time.sleep(max(0, due - time.monotonic()))
        sys.stdout.buffer.writelines(answer(message))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    requests = queue.Queue()
    threading.Thread(target=_write_answers, args=[requests], daemon=True).start()
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            requests.put((time.monotonic() + delay_s(message), message))
