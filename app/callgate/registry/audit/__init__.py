"""What a configuration means for each tool, and where it is likely to disappoint. No I/O, and it changes nothing."""

from callgate.registry.audit.advice import Advice, lines_of
from callgate.registry.audit.facts import facts_of
from callgate.registry.audit.rules import advise
from callgate.registry.audit.warnings import warn

__all__ = ["Advice", "advise", "facts_of", "lines_of", "warn"]
