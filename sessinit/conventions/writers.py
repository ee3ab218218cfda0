"""The libraries that write weights, and the ways in which their files record a model."""

from enum import Enum

from sessinit.core.stored import Listing

BACKBONE = "backbone"  # under which a KerasHub task holds its own
TORCH, KERAS_2, KERAS_3, THEANO, FLAX = "PyTorch", "Keras 2", "Keras 3", "Theano", "Flax"
LIKE_TORCH = "a converter from PyTorch"  # whose layout counts only where the model has layers to go by
OLD_HARD_SIGMOID = "the hard_sigmoid of Keras 1 and 2"  # whose slope is 0.2; that of Keras 3 is 1/6


class Structure(Enum):
    """How a file records the model that it was saved from."""

    OBJECT_GRAPH = "object graph"
    KERAS_GROUPS = "Keras file structure"
    KERAS_NAMES = "Keras layer names"


def may_have_another_layout(listing: Listing) -> bool:
    """Whether anything in the file speaks against its being a plain list of a Keras model's arrays."""
    return bool(listing.written_by) or listing.format in ("ONNX", "GGUF", "Flax msgpack")
