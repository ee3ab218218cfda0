"""Recording a run of a PyTorch module."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sessinit.core import dtypes, roles
from sessinit.core.value import Value
from sessinit.derived.live_models import TorchModule, of_torch
from sessinit.porting.activations import Activation
from sessinit.porting.inputs import Inputs
from sessinit.porting.recording import Recording, Settings, Use, role_of
from sessinit.sources.python.mapping import as_array
from sessinit.sources.source import Source
from sessinit.transforms import factors
from sessinit.transforms.regroup import split_value

Tensor = Any
_RECURRENT = re.compile(r"((?:weight|bias)_[ih]h)(_l\d+(?:_reverse)?)?")
_STEM = re.compile(r"(.+)_(weight|bias)")
_SETTINGS = {"eps": "epsilon", "variance_epsilon": "epsilon", "epsilon": "epsilon"} | {
    name: name for name in ("stride", "padding", "dilation", "padding_mode")
}


def record(module: TorchModule, inputs: Inputs) -> Recording:
    import torch

    source = of_torch(module)
    recorder = _Recorder(module, source)
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(()))

    def as_tensor(value: object) -> Tensor:
        tensor = value.detach().clone() if isinstance(value, torch.Tensor) else torch.tensor(as_array(value))
        if tensor.is_floating_point():
            return tensor.to(like.device, like.dtype)
        return tensor.to(like.device, torch.int64 if tensor.dtype == torch.int32 else tensor.dtype)

    given = inputs.map(as_tensor)
    with _evaluating(module), recorder.hooks(), torch.no_grad(), _watching(recorder.note_use):
        outputs = recorder.activations_in(module(*given.arguments, **given.keywords))
    recording = recorder.finish(outputs)
    convolved = [use.inputs[0] for use in recording.uses if "stride" in use.settings and use.inputs]
    recording.convolved = {
        i for i, a in enumerate(inputs.activations()) if any(a.array.shape == b.array.shape for b in convolved)
    }
    return recording


@contextlib.contextmanager
def _evaluating(module: TorchModule) -> Iterator[None]:
    modes = {inner: inner.training for inner in module.modules()}
    try:
        module.eval()
        for inner in modes:
            inner.training = False  # some classes keep a part training
        yield
    finally:
        for inner, mode in modes.items():
            inner.training = mode


def _watching(note: Callable[[object], None]) -> contextlib.AbstractContextManager[object]:
    """Hears of the arguments of every operation, since a parameter may be used outside its own module."""
    from torch.overrides import TorchFunctionMode

    class Mode(TorchFunctionMode):
        def __torch_function__(
            self,
            func: Callable[..., object],
            types: object,
            args: tuple[object, ...] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            result = func(*args, **(kwargs or {}))
            if next(_tensors(result), None) is not None:  # asking for a shape or a dtype is no use
                note((args, kwargs))
            return result

    return Mode()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif hasattr(value, "requires_grad") and hasattr(value, "_version"):
        yield value


class _Recorder:
    def __init__(self, root: TorchModule, source: Source) -> None:
        self._root, self._source, self._clock = root, source, itertools.count()
        self._names = {id(tensor): name for name, tensor in reversed(root.state_dict(keep_vars=True).items())}
        self._first_use: dict[str, int] = {}
        self._seen: dict[tuple[int, int], tuple[Tensor, Activation]] = {}
        self._calls: dict[TorchModule, list[tuple[int, list[Activation], list[Activation]]]] = {}

    def note_use(self, arguments: object) -> None:
        for tensor in _tensors(arguments):
            if name := self._names.get(id(tensor)):
                self._first_use.setdefault(name, next(self._clock))

    def activations_in(self, value: object) -> list[Activation]:
        found = []
        for tensor in _tensors(value):
            if id(tensor) not in self._names and tensor.numel() and not tensor.is_sparse and not tensor.is_complex():
                # A later operation may change the tensor in place, so it is copied now.
                key = id(tensor), 0 if tensor.is_inference() else tensor._version
                if key not in self._seen:
                    self._seen[key] = tensor, Activation(as_array(tensor).copy())
                found.append(self._seen[key][1])
        return found

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        running: list[tuple[int, list[Activation]]] = []

        def before(module: TorchModule, arguments: object, keywords: object) -> None:
            running.append((next(self._clock), self.activations_in((arguments, keywords))))

        def after(module: TorchModule, arguments: object, output: object) -> None:
            self._calls.setdefault(module, []).append((*running.pop(), self.activations_in(output)))

        with contextlib.ExitStack() as stack:
            for module in self._root.modules():
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
            yield

    def finish(self, outputs: list[Activation]) -> Recording:
        source = self._source
        values: dict[str, Value] = {
            name.replace(".", "/"): entry
            for name, entry in {**source.entries, **source.aliases}.items()
            if dtypes.kind(entry.dtype) == "float" and entry.role != roles.COUNTER
        }
        products = dict(factors.products(values))
        parts = {entry for product in products.values() for entry in product.entries}
        by_module: dict[str, dict[str, Value]] = {}
        for name, value in {**values, **products}.items():
            if value not in parts:
                by_module.setdefault(name.rpartition("/")[0].replace("/", "."), {})[name.rpartition("/")[2]] = value
        recording = Recording(source, [], [activation for _, activation in self._seen.values()], outputs)
        for name, module in self._root.named_modules():
            for stem, group in _groups(by_module.get(name, {})).items():
                self._add_uses(recording, ".".join(filter(None, (name, stem))), module, group, is_main=not stem)
        recording.uses.sort(key=lambda use: use.time)
        return recording

    def _add_uses(
        self, recording: Recording, name: str, module: TorchModule, group: dict[str, Value], is_main: bool
    ) -> None:
        times = [
            self._first_use[e.name] for value in group.values() for e in value.entries if e.name in self._first_use
        ]
        settings: Settings = {
            ours: vars(module)[theirs] for theirs, ours in _SETTINGS.items() if theirs in vars(module)
        }
        if not times:
            recording.idle.append(Use(name, group, 0, True))
            return
        has_parts = any(
            self._has_parameters(child) for label, child in module.named_children() if label != "parametrizations"
        )
        is_table = hasattr(module, "num_embeddings")
        for time, inputs, outputs in self._calls.get(module, ()):
            output = outputs[0] if outputs and is_main and not has_parts and "weight_hh" not in group else None
            start = time if output else max(time, min(times))
            recording.uses.append(Use(name, group, start, True, inputs, output, settings, is_table))
        if module not in self._calls and not self._is_tied_to_a_called_module(module):
            recording.uses.append(Use(name, group, min(times), True, settings=settings))

    def _is_tied_to_a_called_module(self, module: TorchModule) -> bool:
        own = {id(parameter) for parameter in module.parameters(recurse=False)}
        return bool(own) and own <= self._of_called_modules

    @functools.cached_property
    def _of_called_modules(self) -> set[int]:
        return {id(parameter) for module in self._calls for parameter in module.parameters(recurse=False)}

    @staticmethod
    def _has_parameters(module: TorchModule) -> bool:
        return next(module.parameters(), None) is not None


def _groups(values: dict[str, Value]) -> dict[str, dict[str, Value]]:
    """A module's own parameters, by what belongs together. The main group is called ""."""
    groups: dict[str, dict[str, Value]] = {}
    for leaf, value in values.items():
        if recurrent := _RECURRENT.fullmatch(leaf):
            stem, role = recurrent[2] or "", recurrent[1]
        elif named := _STEM.fullmatch(leaf):
            stem, role = named[1], named[2]
        elif role_of(leaf) in ("weight", "bias", "mean", "variance") and role_of(leaf) not in groups.get("", ()):
            stem, role = "", role_of(leaf)
        else:
            stem, role = ("" if len(values) == 1 else leaf), "weight"
        groups.setdefault(stem, {})[role] = value
    return _with_split_bias(groups)


def _with_split_bias(groups: dict[str, dict[str, Value]]) -> dict[str, dict[str, Value]]:
    """MultiheadAttention keeps one bias for its three projections, even where it has a weight for each."""
    if "q_proj" in groups and groups.get("in_proj", {}).keys() == {"bias"}:
        for stem, bias in zip(
            ("q_proj", "k_proj", "v_proj"), split_value(groups.pop("in_proj")["bias"], 3, 0), strict=True
        ):
            groups[stem]["bias"] = bias
    return groups
