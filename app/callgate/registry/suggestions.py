"""The tools that a model probably meant when it calls one that does not exist."""

import re
from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches

_MAX_SUGGESTIONS = 3
_MAX_NAME_CHARS = 200
_NAMESPACE_SEPARATOR = re.compile(r"[.:/]|__")
_TRAILING_MARKUP = re.compile(r"[<({].*", re.DOTALL)
_PUNCTUATION = re.compile(r"[\W_]+")


def suggest(name: str, names: Iterable[str]) -> list[str]:
    """Up to three of `names`, the likeliest first. A suggestion is only shown to the model; it is never run.

    Case and punctuation are ignored (`NOTE`, `getWeather`), as are a namespace before the name (`functions.find`) and
    markup after it (`find<|channel|>`). If that leaves no exact match, similar spellings are suggested.
    """
    by_spelling = defaultdict(list)
    for known in names:
        by_spelling[_normalise(known)].append(known)
    parts = _NAMESPACE_SEPARATOR.split(_TRAILING_MARKUP.sub("", name[:_MAX_NAME_CHARS]))
    suffixes = [_normalise("".join(parts[start:])) for start in range(len(parts))]
    matches = (
        [spelling for spelling in (*suffixes, *map(_normalise, parts)) if spelling in by_spelling][:1]
        or get_close_matches(suffixes[0], by_spelling, _MAX_SUGGESTIONS)
        or get_close_matches(suffixes[-1], by_spelling, _MAX_SUGGESTIONS)
    )
    return [known for spelling in matches for known in by_spelling[spelling]][:_MAX_SUGGESTIONS]


def _normalise(name: str) -> str:
    return _PUNCTUATION.sub("", name).casefold()
