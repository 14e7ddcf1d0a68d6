"""`max_buffered_bytes`: one budget for all that a worker holds for its callers. No I/O.

Theory of operation
===================

Each request has an `Account`. Whatever takes memory for the request adds it there: its body, parsed arguments, results
and the response. Whatever is left in the account is given back when both the request and its batch have ended.

Counting never fails and never waits, since bytes that have arrived cannot be sent back. The bound comes from asking
*before* the next bytes are let in: before more of a body is read, before an attempt starts, before a large answer is
read from a backend or from Redis. There is room while the budget is not used up. If there is none, a request that has
run nothing yet is refused, and any other waits. The oldest request is the first to go on.

Waiting alone would deadlock, as the memory is held by requests that need more of it to finish. So one request at a
time, the oldest that waits, has the *overdraft*: it goes on although there is no room, until it has finished, stands
still, or there is room again. A worker thus holds at most the budget and one request, which the other limits bound.

Waiting does not help against a caller that stops reading or uploading. Each wait for a caller is a `CallerWait`. If
memory is short and such waits last too long, they are cut off, those that lose the least by it first.

A client that has used up its share finds no room. To other clients it counts with no more than that share, so not even
its overdraft takes the part that is kept for them.
"""

from callgate.memory.account import Account, Reservation
from callgate.memory.budget import MemoryBudget
from callgate.memory.callers import CallerWait, CutOff, Patience
from callgate.memory.sizes import LARGE_BYTES, parsed_size

__all__ = ["LARGE_BYTES", "Account", "CallerWait", "CutOff", "MemoryBudget", "Patience", "Reservation", "parsed_size"]
