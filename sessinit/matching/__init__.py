"""Which stored value belongs to which variable. Nothing here knows a library, reads a value or changes a model.

A matcher is given a `Request` and answers with a `Pairing`. There are three:

1. `by_mapping.py` pairs as a saved mapping says.
2. `by_structure.py` finds the model's place in a saved tree. `walk.py` then pairs attributes and chosen names, and
   `ordering.py` pairs the remaining layers by their order where only one answer keeps it.
3. `by_name.py` compares names. Where those hold counters, `counters.py` makes trees of them for the same walk.

`renaming.py` applies the options to the stored names for all three.
"""
