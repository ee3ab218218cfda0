"""Originals that carry their own graph: ONNX files, frozen graphs, checkpoints, SavedModels and sessions.

1. `original.py` opens one, and `endpoints.py` settles which tensors are fed and which are the outputs.
2. The format's runner in `backends/` checks the operators, runs them, and gives a `GraphRun` (`backends/graph.py`).
3. `recorder.py` finds the uses of parameters in that run, with `dataflow.py`, `norms.py`, `cells.py` and `unrolled.py`.
"""
