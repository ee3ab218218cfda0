"""What is done to values on their way in: PyTorch layouts and model surgery."""

from sessinit.transforms.idioms import register_torch_layer
from sessinit.transforms.regroup import join, split
from sessinit.transforms.steps import (
    Step,
    adapt_input_channels,
    flatten_to_channels_last,
    forget_bias,
    overlap,
    reshape,
    resize_position_grid,
    skip_rows,
    transpose,
)
from sessinit.transforms.vocabulary import remap_vocabulary

__all__ = [
    "Step",
    "adapt_input_channels",
    "flatten_to_channels_last",
    "forget_bias",
    "join",
    "overlap",
    "register_torch_layer",
    "remap_vocabulary",
    "reshape",
    "resize_position_grid",
    "skip_rows",
    "split",
    "transpose",
]
