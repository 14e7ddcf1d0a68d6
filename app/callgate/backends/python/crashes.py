"""Describing an exception of a tool's code for the log.

Only types and places are told. An exception's text and a frame's variables may hold arguments or secrets.
"""

import traceback
from itertools import dropwhile
from pathlib import Path

_OWN_FOLDER = str(Path(__file__).parent)
_MAX_FRAMES = 40
_MAX_EXCEPTIONS = 5


def describe_stack(error: BaseException) -> str:
    """One line, such as `KeyError at shop.py:9 in refund > db.py:4 in find; from OSError at ...`, with whole paths."""
    chain = [error]
    while len(chain) < _MAX_EXCEPTIONS and (earlier := _earlier(chain[-1])) is not None:
        chain.append(earlier)
    return "; from ".join(map(_with_frames, chain))


def describe_origin(error: BaseException) -> str:
    """The type, and the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if frame.filename.startswith("<") else f" at {Path(frame.filename).name}:{frame.lineno}"
    return type(error).__name__ + place


def _earlier(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _with_frames(error: BaseException) -> str:
    walk = traceback.walk_tb(error.__traceback__)
    frames = [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in walk]
    frames = list(dropwhile(lambda frame: frame.startswith(_OWN_FOLDER), frames))
    if (surplus := len(frames) - _MAX_FRAMES) > 0:
        frames[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2] = [f"({surplus} more)"]
    return type(error).__name__ + (f" at {' > '.join(frames)}" if frames else "")
