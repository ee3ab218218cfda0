"""Running a PyTorch module in inference mode and in float32, and leaving it as it was.

A run may change a module: it fills caches, counts steps, renormalises the rows of a table or exchanges its own parts.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np

from sessinit.core.errors import require, some
from sessinit.derived.live_models import TorchModule
from sessinit.originals.recording import Replaced

Tensor = Any
Handler = Callable[[Callable[..., object], tuple[object, ...], dict[str, object]], object]

_IN_PLACE = re.compile(r"\w*[^_]_|__(setitem|i(add|sub|mul|truediv|pow))__")


@contextlib.contextmanager
def borrowed(module: TorchModule, replaced: Replaced) -> Iterator[None]:
    import torch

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
    import torch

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
        with watching(call):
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


def watching(handle: Handler) -> contextlib.AbstractContextManager[object]:
    """In the block, `handle` makes each call of a torch function."""
    from torch.overrides import TorchFunctionMode

    class Mode(TorchFunctionMode):
        def __torch_function__(
            self,
            func: Callable[..., object],
            types: object,
            args: tuple[object, ...] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            return handle(func, args, kwargs or {})

    return Mode()


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(type(value), "requires_grad") and hasattr(type(value), "_version"):
        yield value
