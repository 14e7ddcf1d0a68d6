"""The labelled turns, and a way to read one as the gateway does."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from callgate.config.schema import Limits
from callgate.formats import BadBody, Room, Turn
from callgate.model import Outcome, Result

QUIRKS = Path(__file__).parent / "quirks"
RECORDINGS = Path(__file__).parents[3] / "shared" / "data" / "recordings"
CONTENT_TYPES = {".sse": "text/event-stream", ".jsonl": "application/x-ndjson", ".json": "application/json"}


@dataclass
class Sample:
    path: Path

    def __post_init__(self):
        self.format = self.path.parent.name
        self.body = self.path.read_bytes()
        self.content_type = CONTENT_TYPES[self.path.suffix]
        self.expected = json.loads(self.path.with_suffix(".expected.json").read_bytes())

    def read(self, chunks=None, **options):
        return read(self.format, [self.body] if chunks is None else chunks, self.content_type, **options)

    def events(self):
        if self.path.suffix == ".json":
            return [json.loads(self.body)]
        lines = (line.removeprefix(b"data:").strip() for line in self.body.splitlines())
        return [json.loads(line) for line in lines if line.startswith(b"{")]


def _samples(folder):
    paths = (path for path in sorted(folder.glob("*/*")) if not path.name.endswith(".expected.json"))
    return [pytest.param(Sample(path), id=f"{path.parent.name}/{path.name}") for path in paths]


_NO_RECORDINGS = pytest.param(None, id="recordings", marks=pytest.mark.skip(reason=f"{RECORDINGS} is absent"))
every_sample = pytest.mark.parametrize("sample", _samples(QUIRKS) + (_samples(RECORDINGS) or [_NO_RECORDINGS]))


@dataclass
class Reading:
    turn: Turn
    calls: list = field(default_factory=list)
    early: list = field(default_factory=list)

    @property
    def run(self):
        return [(call.name, call.arguments) for call in self.calls if not call.refusal]

    @property
    def refusals(self):
        return [call.refusal and call.refusal.kind for call in self.calls]

    def summary(self, *outcomes):
        """Without `outcomes`, each call that ran is answered with its index."""
        outcomes = outcomes or [Outcome(b"%d" % call.index, call.refusal) for call in self.calls]
        return self.turn.summary(map(Result, self.calls, outcomes))


def read(
    format, chunks, content_type="application/x-ndjson", *, early=True, lenient=False, room=(50_000, 400_000), **limits
):
    """With `lenient`, a body that becomes unreadable is a turn that broke off."""
    reading = Reading(turn := Turn(format, content_type, Limits(**limits), Room(*room)))
    try:
        for chunk in chunks:
            for draft in turn.feed(chunk):
                if early and draft.whole is not None:
                    reading.early.append(turn.take(draft))
        turn.end()
    except BadBody as error:
        if not lenient:
            raise
        turn.break_off(str(error))
    reading.calls = sorted(reading.early + turn.take_rest(), key=lambda call: call.index)
    return reading


def read_events(format, *events, **options):
    return read(format, [json.dumps(event).encode() + b"\n" for event in events], **options)


def read_whole(format, response, **options):
    return read(format, [json.dumps(response).encode()], "application/json", **options)
