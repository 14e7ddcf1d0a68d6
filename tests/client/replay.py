"""A loopback server that stands in for five providers. Its first turn makes calls, and later ones none."""

import json
import struct
import zlib

from aiohttp import web

from tests.formats.providers import stream

_FORMATS = {
    "chat/completions": "openai-chat",
    "responses": "openai-responses",
    "messages": "anthropic",
    ":streamGenerateContent": "gemini",
    "converse-stream": "bedrock",
}


class Replay:
    def __init__(self):
        self.calls = []
        self.events = None
        """Sent in place of the first turn, if set."""
        self.requests = []

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @property
    def environment(self):
        """Points each SDK here, with credentials that are good for nothing."""
        urls = "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "AWS_ENDPOINT_URL"
        keys = "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
        aws = {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        return dict.fromkeys(urls, self.url) | dict.fromkeys(keys, "dummy") | aws

    async def _answer(self, request):
        format = next(name for end, name in _FORMATS.items() if request.path.endswith(end))
        events = stream(format) if self.requests else self.events or stream(format, *self.calls)
        self.requests.append(await request.json())
        if format == "bedrock":
            return web.Response(
                body=b"".join(map(_aws_frame, events)), content_type="application/vnd.amazon.eventstream"
            )
        names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
        text = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))
        return web.Response(
            text=text + "data: [DONE]\n\n" * (format == "openai-chat"), content_type="text/event-stream"
        )


def _aws_frame(event):
    ((kind, payload),) = event.items()
    fields = {b":event-type": kind.encode(), b":message-type": b"event"}
    headers = b"".join(struct.pack(f">B{len(n)}sBH", len(n), n, 7, len(value)) + value for n, value in fields.items())
    body = json.dumps(payload).encode()
    return _checked(_checked(struct.pack(">II", 16 + len(headers) + len(body), len(headers))) + headers + body)


def _checked(data):
    return data + struct.pack(">I", zlib.crc32(data))
