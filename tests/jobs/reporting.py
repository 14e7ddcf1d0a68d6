"""Python tools that report their progress."""

import asyncio

from callgate import CallContext

contexts = []
gates = {}


async def steps(ctx: CallContext, reports: list[list]):
    """Makes each report, and waits after it until its gate is opened."""
    contexts.append(ctx)
    for number, report in enumerate(reports):
        ctx.progress(*report)
        await gate(number).wait()
    return "ended"


def flood(ctx: CallContext, count: int):
    for number in range(1, count + 1):
        ctx.progress(number, count)


def gate(number):
    return gates.setdefault(number, asyncio.Event())
