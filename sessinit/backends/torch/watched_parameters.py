"""Noticing the first use of a placeholder on PyTorch.

What is watched is a Parameter's memory. `model.parameters()` leads past the Keras variable, and `torch.Tensor(p)` and
`p.as_subclass(...)` make another tensor over the same memory without asking the Parameter.
"""

import contextlib
import sys
from collections.abc import Iterator

import torch

from sessinit.backends.keras import nests
from sessinit.backends.keras.initialiser_hook import KerasPlaceholders, Listener
from sessinit.core.live import Native

_METADATA = ("shape", "ndim", "dtype", "device", "is_meta", "is_cpu", "is_leaf", "requires_grad", "grad_fn")
_NO_USE = {getattr(torch.Tensor, name).__get__ for name in _METADATA}
_NO_USE |= {torch.Tensor.requires_grad.__set__, torch.Tensor.numel}
_listeners: dict[int, Listener] = {}  # by the address of the memory

unwatched = torch._C.DisableTorchFunction  # a block in which nothing counts as a use


class TorchPlaceholders(KerasPlaceholders):
    @contextlib.contextmanager
    def creations(self) -> Iterator[None]:
        with super().creations(), _EveryCall():
            yield

    def _watch(self, variable: Native, listener: Listener) -> None:
        if address := _address(variable._value):
            _listeners[address] = listener
            variable._value.__class__ = _Watched

    def _release(self, variable: Native) -> None:
        if _listeners.pop(_address(variable._value), None):
            variable._value.__class__ = torch.nn.Parameter


class _EveryCall(torch.overrides.TorchFunctionMode):
    """Sees the calls on other tensors, and those such as `torch.tensor(p)` that do not ask their argument's class."""

    def __torch_function__(
        self, function: Native, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        _announce(function, [args, kwargs])
        return function(*args, **kwargs or {})


class _Watched(torch.nn.Parameter):
    """Sees the calls on a Parameter in any thread, and after the model is made."""

    @classmethod
    def __torch_function__(
        cls, function: Native, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        _announce(function, [args, kwargs])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict) -> object:
        _listeners[_address(self)]()
        return self.__deepcopy__(memo)

    def detach(self) -> torch.Tensor:
        """`Parameter(self)` requires this to have the class of `self`, which is a plain Parameter after that use."""
        is_rewrapped = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        plain = torch.Tensor.detach(self)
        return torch.nn.Parameter(plain, requires_grad=False) if is_rewrapped else plain


def _announce(function: Native, arguments: object) -> None:
    if _listeners and function not in _NO_USE:
        for argument in nests.flatten(arguments):
            if isinstance(argument, torch.Tensor) and (listener := _listeners.get(_address(argument))):
                listener()


def _address(tensor: torch.Tensor) -> int:
    """That of its storage, or 0 if it has none, like a sparse or a traced tensor."""
    with unwatched(), contextlib.suppress(RuntimeError):
        return tensor.untyped_storage().data_ptr()
    return 0
