"""Originals that carry their own graph: ONNX files, frozen graphs, checkpoints, SavedModels and sessions.

1. `original.py` opens one, and `endpoints.py` settles which tensors are fed and which are the outputs.
2. The format's translator checks the operators, runs them in the format's own runtime, and gives a `Run` (`graph.py`).
3. `recorder.py` finds the uses of parameters in that run, with `dataflow.py`, `norms.py`, `cells.py` and `unrolled.py`.
"""
