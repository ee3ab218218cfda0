"""Watching a PyTorch module run in inference mode and in float32, and leaving it as it was.

A run may change a module: it fills caches, counts steps, renormalises the rows of a table or exchanges its own parts.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sessinit.backends.graph import Replaced
from sessinit.core.errors import require, some
from sessinit.sources.python.in_memory import as_array

TorchModule = Any
Tensor = Any
Handler = Callable[[Callable[..., object], tuple[object, ...], dict[str, object]], object]

_IN_PLACE = re.compile(r"\w*[^_]_|__(setitem|i(add|sub|mul|truediv|pow))__")


@contextlib.contextmanager
def borrowed(module: TorchModule, replaced: Replaced) -> Iterator[None]:
    with _attributes_kept(module), _tensors_kept(module) as written:
        module.eval()
        require(
            not written,
            f"The original changes {some(written, 3)} when it enters inference mode. Call original.eval() first.",
        )
        for inner in module.modules():
            inner.training = False  # some classes keep a part training
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point() and tensor.element_size() < 4:
                with torch.inference_mode(tensor.is_inference()):  # new data must be of the tensor's own kind
                    tensor.data = tensor.data.float()
        for name, tensor in module.state_dict(keep_vars=True).items():
            if name in replaced:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.new_tensor(replaced[name].astype(np.float64))
        with torch.no_grad():
            yield


def as_input(module: TorchModule, value: object) -> Tensor:
    """A new tensor on the module's device, with its type of floats, and with int64 for indices."""
    like = next((parameter for parameter in module.parameters() if parameter.is_floating_point()), torch.zeros(()))
    tensor = value.detach().clone() if isinstance(value, torch.Tensor) else torch.tensor(as_array(value))
    if tensor.is_floating_point():
        return tensor.to(like.device, like.dtype)
    return tensor.to(like.device, torch.int64 if tensor.dtype == torch.int32 else tensor.dtype)


def is_scripted(module: TorchModule) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


@contextlib.contextmanager
def hooked(modules: Iterable[TorchModule], before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """In the block, each module's calls are announced. TorchScript allows no hooks."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if not is_scripted(module):
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
        yield


@contextlib.contextmanager
def _attributes_kept(module: TorchModule) -> Iterator[None]:
    """Also the items of its dicts and lists, among which are its buffers and its children."""
    modes = {inner: inner.training for inner in module.modules()}  # TorchScript keeps this outside of vars()
    held: list[Any] = [value for inner in modes for value in (vars(inner), *vars(inner).values())]
    before = [(value, copy(value)) for value in held if type(value).__name__ in ("dict", "OrderedDict", "list", "set")]
    try:
        yield
    finally:
        for container, items in before:
            if isinstance(container, list):
                container[:] = items
            else:
                container.clear()
                container.update(items)
        for inner, mode in modes.items():
            inner.training = mode


@contextlib.contextmanager
def _tensors_kept(module: TorchModule) -> Iterator[list[str]]:
    """Buffers are copied at once, and parameters only when they are about to be written. It lists their names."""
    own = {tensor: tensor.data for tensor in (*module.parameters(), *module.buffers())}
    copies = [(own[buffer], own[buffer].clone()) for buffer in module.buffers() if _memory(buffer)]
    uncopied: dict[int, list[tuple[str, Tensor]]] = {}
    for name, parameter in module.named_parameters():
        if memory := _memory(parameter):
            uncopied.setdefault(memory, []).append((name, own[parameter]))
    written: list[str] = []

    def call(function: Callable[..., object], arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
        changed = [keywords.get("out")]
        if _IN_PLACE.fullmatch(getattr(function, "__name__", "")) or keywords.get("inplace"):
            changed += [*arguments[:1], keywords.get("tensor")]
        if keywords.get("max_norm"):  # an embedding renormalises the rows that it reads
            changed += arguments[:2]
        for tensor in tensors_in(changed):
            for name, data in uncopied.pop(_memory(tensor), ()):
                copies.append((data, data.clone()))
                written.append(name)
        return function(*arguments, **keywords)

    try:
        with Watching(call):
            yield written
    finally:
        for data, before in copies:
            if not torch.equal(data, before):
                data.copy_(before)
        for tensor, data in own.items():
            if (tensor.dtype, _memory(tensor)) != (data.dtype, _memory(data)):
                tensor.data = data


def _memory(tensor: Tensor) -> int:
    """The address that it shares with its views. It is 0 for one without plain memory, such as a sparse tensor."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return 0


class Watching(TorchFunctionMode):
    """In its block, `handle` makes each call of a torch function."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return self._handle(func, args, kwargs or {})


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(value, torch.Tensor):
        yield value


def identity_of(tensor: Tensor) -> tuple[int, int]:
    """It changes when the tensor is written in place."""
    return id(tensor), 0 if tensor.is_inference() else tensor._version
