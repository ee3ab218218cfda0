"""What a variable or a stored tensor is for: a weight, or a kind of training state."""

WEIGHT = "weight"
OPTIMIZER = "optimizer"
COUNTER = "counter"
AVERAGE = "average"
STATE = "state"  # metrics, random generators, dataset iterators
METADATA = "metadata"


def bare(name: str) -> str:
    return name[:-2] if name.endswith(":0") else name
