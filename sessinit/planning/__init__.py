"""From two listings and the options to a plan with every fault, in the steps that `planner.py` lists. No I/O."""
