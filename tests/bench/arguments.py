"""What invalid arguments cost, beside valid ones of the same size: in CPU, and in a process's peak memory.

Each side is the part of a call that comes before its backend: the body is parsed, and the arguments are read, bound,
validated and encoded for sending. Peak memory is taken in a fresh process, less what that held before.

Parsing alone costs up to three times more for one shape of JSON than for another of its size, whatever the schema. So
invalid arguments are compared with two valid calls: one that fits their schema, and their own bytes sent to a tool that
takes anything. The target applies to the dearer of the two, and the ratio to the first is shown in brackets.
"""

import itertools
import multiprocessing
import resource
import time

from callgate import jsonio
from callgate.model import Refused
from tests.bench.report import heading, judge, show
from tests.support.configs import registry_of

SIZE = 1_000_000
ROUNDS = 5
MOST_RATIO = 2
ROW = dict.fromkeys("abcde", 1)
ITEM = {"type": "object", "properties": {name: {"type": "integer"} for name in ROW}, "required": list(ROW)}
ITEMS = {"type": "array", "items": {"$ref": "#/$defs/item"}}
INTEGERS = {"type": "array", "items": {"type": "integer"}}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "rows": ITEMS}}


def many(value):
    return [value] * (SIZE // len(jsonio.dumps([value])[1:]))


def named(value):
    return {f"k{number:06}": value for number in range(SIZE // len(jsonio.dumps({"k000000": value})[1:]))}


def nested(rows):
    """At each level, `rows` follows `next`, so the search for a fault cannot tell which of them is the large one."""
    node = {"rows": rows}
    for _ in range(50):
        node = {"next": node, "rows": [ROW] * 20}
    return node


CASES = {  # the schema of the one argument, and what makes a valid and an invalid value for it
    "Empty items, five fields required": (ITEMS, lambda: many(ROW), lambda: many({})),
    "One bad item, at the end": (ITEMS, lambda: many(ROW), lambda: [*many(ROW), {}]),
    "Empty items, in a list or null": ({"anyOf": [ITEMS, {"type": "null"}]}, lambda: many(ROW), lambda: many({})),
    "Empty items, in one of two lists": ({"oneOf": [ITEMS, INTEGERS]}, lambda: many(ROW), lambda: many({})),
    "A map of empty values": ({"additionalProperties": ITEM}, lambda: named(ROW), lambda: named({})),
    "A map with one bad value": ({"additionalProperties": ITEM}, lambda: named(ROW), lambda: named(ROW) | {"z": 1}),
    "Unexpected members": (
        {"patternProperties": {"^k": {}}, "additionalProperties": False},
        lambda: named(1),
        lambda: {name.upper(): 1 for name in named(1)},
    ),
    "A long list where it must be short": ({"oneOf": [ITEMS, {"maxItems": 1}]}, lambda: many(ROW), lambda: many([])),
    "A long string against a pattern": ({"pattern": "^a*$"}, lambda: "a" * SIZE, lambda: "a" * SIZE + "b"),
    "Numbers as text, and one word": (INTEGERS, lambda: many(111), lambda: [*many("1"), "one"]),
    "Numbers as text, the last too large": (
        {"items": {"type": "integer", "maximum": 200}},
        lambda: many(111),
        lambda: [*many("1"), "300"],
    ),
    "Rows as text, and one empty": (ITEMS, lambda: many(ROW), lambda: [*many(dict.fromkeys(ROW, "1")), {}]),
    "One bad item, 50 levels down": (NODE, lambda: nested(many(ROW)), lambda: nested([*many(ROW), {}])),
}


def prepare(schema, coerces):
    root = {"properties": {"x": schema}, "$defs": {"item": ITEM, "node": NODE}}
    tool = registry_of({"t": {"input_schema": root, "coerce_arguments": coerces}}).tools["t"]

    def run(body):
        try:
            tool.prepare(tool.bind(tool.read_arguments(jsonio.loads(body)), {}), {})
        except Refused:
            return False
        return True

    return run


def cpu_seconds(run, body, is_valid):
    began = time.process_time()
    assert run(body) is is_valid
    return time.process_time() - began


def peak_kilobytes(schema, coerces, body):
    run = prepare(schema, coerces)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run(body)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def compare(pool, schema, coerces, valid, invalid):
    """The CPU and the memory of the invalid call, of the valid one, and of the invalid bytes where they are valid."""
    calls = [(schema, invalid, False), (schema, valid, True), ({}, invalid, True)]
    runs = [(prepare(schema, coerces), body, is_valid) for schema, body, is_valid in calls]
    rounds = [[cpu_seconds(*run) for run in runs] for _ in range(ROUNDS)]
    memory = [pool.apply(peak_kilobytes, (schema, coerces, body)) for schema, body, _ in calls]
    return [min(times) for times in zip(*rounds, strict=True)], memory


def main():
    heading(f"Invalid arguments of {SIZE:,} bytes against valid ones, best of {ROUNDS}: CPU, then memory")
    ratios = []
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for (label, (schema, *makers)), coerces in itertools.product(CASES.items(), (False, True)):
            costs = compare(pool, schema, coerces, *(jsonio.dumps({"x": make()}) for make in makers))
            ratios.append([invalid / max(valid, same) for invalid, valid, same in costs])
            figures = [f"{invalid / max(valid, same):.2f} ({invalid / valid:.2f})" for invalid, valid, same in costs]
            show(label + ", with coercion" * coerces, *figures)
    cpu, memory = map(max, zip(*ratios, strict=True))
    is_quick = judge("CPU, the worst case", [cpu], at_most=MOST_RATIO)
    return judge("Memory, the worst case", [memory], at_most=MOST_RATIO) and is_quick
