"""Is reading a turn linear, and how near the best possible is early start?"""

import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import callgate
from callgate.formats import FORMATS
from tests.bench.report import heading, judge, show
from tests.formats.providers import stream
from tests.formats.samples import read
from tests.support.backend import Backend
from tests.support.gateways import GatewayProcess

FRAGMENT = "Größe ≥ {3}, 'it said'. " * 4
MB = 10**6
MAX_GROWTH = 12
WRITING_S, TOOLS_MS = 1.5, (800, 600, 400)
MAX_OVER_BEST = 1.05


def body_with_an_argument_of(size, format):
    """In fragments of about 100 bytes, and chunks of 16 KiB."""
    count = size // len(FRAGMENT.encode())
    events = stream(format, ("a", "save", {"text": "<<>>"}))
    if format == "gemini":
        piece = {"jsonPath": "$.text", "stringValue": FRAGMENT, "willContinue": True}
        calls = {"name": "save", "willContinue": True}, {"partialArgs": [piece], "willContinue": True}, {}
        first, middle, last = (
            json.dumps({"candidates": [{"content": {"parts": [{"functionCall": it}]}}]}) for it in calls
        )
        lines = [first, *[middle] * count, last]
    else:
        lines = [json.dumps(event, ensure_ascii=False) for event in events]
        at = next(at for at, line in enumerate(lines) if "<<>>" in line)
        opening, closing = json.dumps(' "<<>>"}')[1:-1], json.dumps('"}')[1:-1]
        pieces = [' \\"', *[FRAGMENT] * count, closing]
        fragments = [lines[at].replace(opening, piece) for piece in pieces]
        lines = [*lines[:at], *fragments, *(line.replace("<<>>", FRAGMENT * count) for line in lines[at + 1 :])]
    body = "\n".join(lines).encode()
    return [body[at : at + 16384] for at in range(0, len(body), 16384)], FRAGMENT * count


def reading_s(format, chunks, text):
    began = time.process_time()
    reading = read(format, chunks, max_stream_bytes=200 * MB)
    reading.summary()
    took = time.process_time() - began
    assert reading.run == [("save", {"text": text})]
    return took


def is_reading_linear():
    heading("Reading a turn with a 10 MB argument, against one of 1 MB")
    verdicts = []
    for format in FORMATS:
        bodies = [body_with_an_argument_of(size, format) for size in (MB, 10 * MB)]
        rounds = [[reading_s(format, *bodies[size]) for size in (0, 1, 0)] for _ in range(3)]
        growths = [2 * large / (before + after) for before, large, after in rounds]
        verdicts.append(judge(format, growths, at_most=MAX_GROWTH))
    return all(verdicts)


async def model(tool):
    """Each call is whole a third of the writing time after the one before."""
    calls = [(f"c{ms}", tool, {"script": {"after_ms": ms}}) for ms in TOOLS_MS]
    began, written = time.monotonic(), 0
    for event in stream("anthropic", *calls):
        if event["type"] == "content_block_stop" and event["index"] >= 2:
            written += 1
            await asyncio.sleep(began + WRITING_S * written / len(calls) - time.monotonic())
        yield event


async def turn_s(gate, tool):
    began = time.monotonic()
    turn = await gate.turn("anthropic", model(tool))
    assert [result.ok for result in turn.results] == [True] * len(TOOLS_MS)
    return time.monotonic() - began


async def is_early_start_near_the_best(folder):
    tools = {"early": {"read_only": True}, "late": {"read_only": True, "start_early": False}}
    async with (
        Backend() as backend,
        GatewayProcess(folder, {"backends": backend.config(tools)}) as gateway,
        callgate.AsyncClient(gateway.url) as gate,
    ):
        await gate.call("early")
        early, late = [statistics.median([await turn_s(gate, tool) for _ in range(3)]) for tool in tools]
        gateway.log_path.write_bytes(b"")
    best = max(WRITING_S * place / len(TOOLS_MS) + ms / 1000 for place, ms in enumerate(TOOLS_MS, 1))
    heading("A streamed turn with three slow reads")
    show("With early start", f"{early:.3f} s", f"{late:.3f} s without; the best possible is {best:.3f} s")
    return judge("Against the best possible", [early / best], at_most=MAX_OVER_BEST)


def main():
    with tempfile.TemporaryDirectory() as folder:
        return all([is_reading_linear(), asyncio.run(is_early_start_near_the_best(Path(folder)))])
