"""Agents send calls to three gateways while workers, connections and Redis fail. See docs/guarantees.md.

A run only records what happens (`observations`), and is judged afterwards. To cover a new feature, add to these:

    tools.py     a tool or a limit
    workload.py  a kind of request
    faults.py    a fault
    checks.py    a promise that must hold; `excuses.py` has the cases in which the manual promises less
    broken.py    a copy of the gateway that breaks the promise, to show that the check sees it
"""
