"""Everything that is done with a tool's JSON Schema. No I/O.

`dialects` rewrites a schema in one dialect, which is all that the other modules know. `publishing` and `names` make
the copy that models are given. `subschemas` validates parts of a value, for `coercion` and `faults`.
"""
