"""Recording a run of a PyTorch module."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sessinit.backends.graph import Replaced
from sessinit.backends.torch import module_calls
from sessinit.backends.torch.module_calls import Tensor, identity_of, tensors_in
from sessinit.conventions import layer_settings
from sessinit.conventions.layer_settings import Settings
from sessinit.conventions.leaf_names import role_of
from sessinit.core import dtypes, roles
from sessinit.core.conversions import Concat, Fill
from sessinit.core.value import Value, convert
from sessinit.derived.live_models import TorchModule, of_torch
from sessinit.loading import signals
from sessinit.originals.activations import Activation
from sessinit.originals.inputs import Inputs, padding_of
from sessinit.originals.recording import Operation, Outputs, Recording, Use
from sessinit.sources.python.in_memory import as_array
from sessinit.transforms import factors
from sessinit.transforms.regroup import reshaped, split_value

_RECURRENT = re.compile(r"((?:weight|bias)_[ih]h)(_l\d+(?:_reverse)?)?")
_STEM = re.compile(r"(.+)_(weight|bias)")
# The functions that are recorded as operations, with the names of their arguments after the first.
_FUNCTIONS = {
    r"max_pool\dd": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    r"avg_pool\dd": ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"),
    r"interpolate": ("size", "scale_factor", "mode", "align_corners"),
    r"pad": ("pad", "mode"),
    r"dropout(\dd)?": ("p",),
    r"hardtanh": ("min_val", "max_val"),
    r"clamp": ("min", "max"),
    r"adaptive_\w+|mean|amax|max|sum|normalize|(layer|group|instance|rms)_norm|pixel_shuffle|flip": (),
    r"(leaky_)?relu6?|[gs]?elu|[sg]i?lu|mish|tanh|(hard)?sigmoid|hardswish|softplus|(log_)?softmax|exp": (),
}
_DOTS_AND_SLASHES = str.maketrans("./", "/.")  # a module's own name may hold a slash, but never a dot
_LARGE = 1 << 20  # an operation's values above this size are kept only if its input is kept anyway


def record(module: TorchModule, inputs: Inputs, replaced: Replaced) -> Recording:
    recording = Recording(of_torch(module), padding=padding_of(inputs), replaced=replaced)
    recorder, saved = _Recorder(module, recording), module.state_dict()
    recording.rounded = [
        n for n, t in module.named_buffers() if t.is_floating_point() and t.element_size() < 4 and n not in saved
    ]
    with module_calls.borrowed(module, replaced):
        given = inputs.map(functools.partial(module_calls.as_input, module))
        with (
            module_calls.hooked(module.modules(), recorder.enter, recorder.leave),
            module_calls.Watching(recorder.call),
        ):
            result = module(*given.arguments, **given.keywords)
        recording.outputs = Outputs.of(result, recorder.returned)
    recorder.finish()
    recording.convolved = {use.given.array.shape for use in recording.uses if use.is_convolution and use.given}
    return recording


class _Call(NamedTuple):
    time: int
    inputs: list[Activation]
    outputs: list[Activation]


class _Recorder:
    def __init__(self, root: TorchModule, recording: Recording) -> None:
        self._root, self._recording, self._clock = root, recording, itertools.count()
        self._modules = {module: name for name, module in root.named_modules()}
        self._names = {id(tensor): name for name, tensor in reversed(root.state_dict(keep_vars=True).items())}
        self._first_use: dict[str, int] = {}
        self._seen: dict[tuple[int, int], tuple[Tensor, Activation]] = {}
        self._calls: dict[TorchModule, list[_Call]] = {}
        self._running: list[tuple[TorchModule, int, list[Activation]]] = []

    def call(
        self, function: Callable[..., object], arguments: tuple[object, ...], keywords: dict[str, object]
    ) -> object:
        """Note which parameters it reads, since one may be used outside its own module, and record an operation."""
        name = getattr(function, "__name__", "").strip("_")
        parameters, first = _parameters_of(name), next(tensors_in(arguments[:1]), None)
        read = [self._names[id(tensor)] for tensor in tensors_in((arguments, keywords)) if id(tensor) in self._names]
        is_kept = first is not None and (identity_of(first) in self._seen or first.numel() <= _LARGE)
        given = self.activations_in(first) if parameters is not None and is_kept and not read else []
        result = function(*arguments, **keywords)
        if next(tensors_in(result), None) is not None:  # asking for a shape or a dtype is no use
            for parameter in read:
                self._first_use.setdefault(parameter, next(self._clock))
        if given and given[0].is_float and (outputs := self.activations_in(result)):
            stated = {**dict(zip(parameters or (), arguments[1:], strict=False)), **keywords}
            if name == "instance_norm":
                stated["num_groups"] = given[0].array.shape[1]
            owner = self._modules[self._running[-1][0]] if self._running else ""
            shown = f"{name} in {owner}" if owner else name
            self._recording.operations.append(Operation(shown, _function_settings(name, stated), given[0], outputs[0]))
        return result

    def activations_in(self, value: object) -> list[Activation]:
        found = []
        for tensor in tensors_in(value):
            if id(tensor) not in self._names and tensor.numel() and not tensor.is_sparse and not tensor.is_complex():
                key = identity_of(tensor)
                if key not in self._seen:  # a later operation may change it in place, so it is copied now
                    self._seen[key] = tensor, self._recording.padding.activation(as_array(tensor).copy())
                found.append(self._seen[key][1])
        return found

    def enter(self, module: TorchModule, arguments: object, keywords: object) -> None:
        signals.deliver()
        self._running.append((module, next(self._clock), self.activations_in((arguments, keywords))))

    def leave(self, module: TorchModule, arguments: object, output: object) -> None:
        _, time, inputs = self._running.pop()
        outputs = self.activations_in(output)
        self._calls.setdefault(module, []).append(_Call(time, inputs, outputs))
        if outputs and module is not self._root:
            self._recording.inner[self._modules[module]] = outputs[0]

    def finish(self) -> None:
        """Turn the calls into uses."""
        recording = self._recording
        by_module, stated = self._values_by_module(), {self._root: _module_settings(self._root, {})}
        for module, name in self._modules.items():
            stated.update({child: _module_settings(child, stated[module]) for child in module.children()})
            for stem, group in _groups(by_module.get(name, {})).items():
                own = _group_settings(stated[module], stem)
                label = ".".join(filter(None, (name or type(module).__name__, stem)))
                self._add_uses(Use(label, group, 0, True, settings=own), module, stem)
            if module in self._calls:
                # An attention may keep its rate in an attribute, or in a Dropout that it never calls.
                idle = [c for c in module.children() if stated[c].get("kind") == "dropout" and c not in self._calls]
                rates = [stated[module].get("dropout"), *(vars(child).get("p") for child in idle)]
                recording.dropouts += [(name, rate) for rate in rates if rate]
            for time, inputs, _ in self._calls.get(module, ())[-1:]:
                if inputs and time:
                    recording.inner.setdefault(f"the input of {name}", inputs[0])
        recording.uses.sort(key=lambda use: use.time)
        projections = {
            use.name.rpartition(".")[0]: use for use in reversed(recording.uses) if use.settings.get("is_unmixed")
        }
        for use in recording.uses:
            if use.name.endswith(".out_proj") and not use.inputs:  # MultiheadAttention never calls it
                use.follows = projections.get(use.name.removesuffix(".out_proj"))
        recording.integers = dict(self._integers())

    def returned(self, leaf: Tensor) -> list[Activation]:
        if id(leaf) in self._names:  # a parameter itself, such as the log_std of a policy
            self._first_use.setdefault(self._names[id(leaf)], next(self._clock))
            leaf = leaf.detach()
        return self.activations_in(leaf if hasattr(leaf, "shape") else ())

    def _values_by_module(self) -> dict[str, dict[str, Value]]:
        source = self._recording.source
        values: dict[str, Value] = {
            name.translate(_DOTS_AND_SLASHES): entry
            for name, entry in {**source.entries, **source.aliases}.items()
            if dtypes.kind(entry.dtype) == "float" and entry.role != roles.COUNTER
        }
        products = dict(factors.products(values))
        parts = {entry for product in products.values() for entry in product.entries}
        by_module: dict[str, dict[str, Value]] = {}
        for name, value in {**values, **products}.items():
            if value not in parts:
                module, _, leaf = name.translate(_DOTS_AND_SLASHES).rpartition(".")
                by_module.setdefault(module, {})[leaf] = value
        return by_module

    def _integers(self) -> Iterator[tuple[str, Value]]:
        """A buffer that is not saved has no entry. If it only counts 0, 1, 2, ..., a mapping can still make it."""
        entries = self._recording.source.entries
        for name, tensor in self._root.named_buffers():
            if tensor.is_floating_point() or not tensor.ndim or not tensor.numel():
                continue
            if name in entries:
                yield name, entries[name]
            elif np.array_equal(as_array(tensor).ravel(), np.arange(tensor.numel())):
                numbers = (convert(Fill(n, (1,), "int32", "count from 0")) for n in range(tensor.numel()))
                yield name, reshaped(convert(Concat(0), *numbers), tuple(tensor.shape))

    def _add_uses(self, group: Use, module: TorchModule, stem: str) -> None:
        recording = self._recording
        entries = [entry for value in group.values.values() for entry in value.entries]
        times = [self._first_use[entry.name] for entry in entries if entry.name in self._first_use]
        if module_calls.is_scripted(module):
            recording.hidden_in, times = "TorchScript", [next(self._clock)]
        if not times:
            recording.idle.append(group)
            return
        has_parts = any(
            list(child.parameters()) for label, child in module.named_children() if label != "parametrizations"
        )
        for time, inputs, outputs in self._calls.get(module, ()):
            output = outputs[0] if outputs and not stem and not has_parts and "weight_hh" not in group.values else None
            start = time if output else max(time, min(times))
            recording.uses.append(replace(group, time=start, inputs=inputs, output=output))
        if module not in self._calls and not self._is_tied_to_a_called_module(module):
            recording.uses.append(replace(group, time=min(times)))

    def _is_tied_to_a_called_module(self, module: TorchModule) -> bool:
        own = {id(parameter) for parameter in module.parameters(recurse=False)}
        return bool(own) and own <= self._of_called_modules

    @functools.cached_property
    def _of_called_modules(self) -> set[int]:
        return {id(parameter) for module in self._calls for parameter in module.parameters(recurse=False)}


@functools.lru_cache(maxsize=1024)
def _parameters_of(function: str) -> tuple[str, ...] | None:
    return next((names for pattern, names in _FUNCTIONS.items() if re.fullmatch(pattern, function)), None)


def _function_settings(name: str, arguments: dict[str, object]) -> Settings:
    stated = {**layer_settings.read(arguments, "torch"), **layer_settings.kind_of([name])}
    stated |= layer_settings.bounds_of(
        name, *(arguments.get(f"{end}_val", arguments.get(end)) for end in ("min", "max"))
    )
    if "size" in stated:  # a pooling's defaults
        stated = {"stride": stated["size"], "padding": 0, "count_include_pad": True, **stated}
    if name == "interpolate":
        stated["interpolation"] = arguments.get("mode")
    if name == "pad":
        stated["padding_mode"] = str(arguments.get("mode") or "constant").replace("constant", "zeros")
    if stated.get("kind") == "dropout":
        stated["dropout"] = arguments.get("p")
    return stated


def _module_settings(module: TorchModule, parent: Settings) -> Settings:
    classes = [cls.__name__ for cls in reversed(type(module).__mro__) if cls.__module__.startswith("torch.nn")]
    stated = {
        **layer_settings.read(vars(module), "torch"),
        **layer_settings.kind_of([c for c in classes if c[0] != "_"]),
    }
    if "heads" in parent and stated.get("kind") == "linear":
        stated["heads"] = parent["heads"]
    if stated.get("kind") == "recurrent":
        stated = {"gate": "sigmoid", "state_activation": "tanh", "reset_after": True, **stated}
    if "momentum" in stated:
        stated.update(momentum=1 - stated["momentum"], momentum_as_stated=f"PyTorch's {stated['momentum']:g}")
    if "_InstanceNorm" in classes:
        stated["groups"] = module.num_features
    if "_ConvNd" in classes and layer_settings.plain(stated.get("padding")) in (0, "valid"):
        stated.pop("padding_mode", None)
        if not _has_stock_forward(module):  # its own code may pad, as timm's Conv2dSame does
            del stated["padding"]
    if "LayerNorm" in classes and _has_stock_forward(module):
        stated["axes"] = tuple(range(-len(module.normalized_shape), 0))
    elif stated.get("norm") in ("batch", "group"):
        stated["axes"] = (1,)
    return stated


def _has_stock_forward(module: TorchModule) -> bool:
    return bool(type(module).forward.__module__.startswith("torch.nn"))


def _group_settings(stated: Settings, stem: str) -> Settings:
    if stated.get("kind") == "recurrent":
        return {**stated, "backwards": stem.endswith("_reverse"), "is_inner": bool(re.match("_l[1-9]", stem))}
    if stated.get("kind") == "attention" and stem.endswith("_proj"):
        return {**stated, "kind": "linear", "is_unmixed": True}  # all queries come first, then all keys
    return stated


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
