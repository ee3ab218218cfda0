"""The weights' names in Keras 1, and the kernels of Keras on Theano."""

import re

# Keras 1 puts a letter after the layer's name, which may hold slashes:
# W for a kernel, U for a recurrent one, and b for a bias.
KERNEL = re.compile(r".+_W(_[ifcozrh])?(_\d+)?")
RECURRENT_KERNEL = re.compile(r".+_U(_[ifcozrh])?(_\d+)?")
OF_ONE_GATE = re.compile(r".*_([WUb])_([ifcozrh])(_\d+)?")  # the groups are that letter and the gate


def is_flipped_on_theano(*names: str) -> bool:
    """Whether Theano applies a kernel mirrored, by its name or its layer's kind. Only plain convolutions do."""
    return not any(re.search(r"depthwise_kernel|locally_?connected", name) for name in names)
