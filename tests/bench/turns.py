"""Is reading a turn linear, and how near the best possible is early start? Run `python -m tests.bench.turns`."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import callgate
from callgate.formats import FORMATS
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
    growths = []
    for format in FORMATS:
        bodies = [body_with_an_argument_of(size, format) for size in (MB, 10 * MB)]
        for _ in range(3):  # a busy machine can spoil one try, while quadratic reading would fail them all
            before, large, after = (reading_s(format, *bodies[size]) for size in (0, 1, 0))
            if large <= MAX_GROWTH * (small := (before + after) / 2):
                break
        growths.append(large / small)
        print(f"{format:17} 1 MB in {small:.3f} s, 10 MB in {large:.2f} s of CPU: {growths[-1]:.1f} times")
    return max(growths) <= MAX_GROWTH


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
    print(f"A turn takes {late:.3f} s without early start and {early:.3f} s with it.")
    print(f"The best possible is {best:.3f} s: early start is {early / best - 1:.1%} over.")
    return early <= best * MAX_OVER_BEST


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        met = [is_reading_linear(), asyncio.run(is_early_start_near_the_best(Path(folder)))]
    print(f"Targets ({MAX_GROWTH} times, {MAX_OVER_BEST - 1:.0%} over): {'met' if all(met) else 'MISSED'}")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
