"""JSON Schema: admit it, rewrite it for the grammar, complete a partial instance, and validate.

`graph` reads any draft into five kinds of node. `algebra` turns a conjunction of nodes into a union of
`shapes`, each of one JSON type. `normal` writes shapes as a schema that llguidance compiles, `finder`
walks them beside a `partial` instance to end it, and `faults` to say where it went wrong. `judge` has
the last word.
"""
