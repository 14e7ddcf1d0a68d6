"""How a batch is to be run."""

from dataclasses import dataclass


@dataclass(slots=True)
class Options:
    max_concurrency: int = 8
    budget: int | None = None
    deadline_ms: int | None = None
    progress: bool = False
    resumable: bool = True
    listed: bool = False
    """Whether the caller listed all calls at once, with its own ids. Only then do references and keys go by those."""
