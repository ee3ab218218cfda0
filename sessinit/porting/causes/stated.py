"""Causes that both sides state: the shapes, weights and settings of a layer and its counterpart."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sessinit.conventions import layer_settings
from sessinit.conventions.layer_settings import Settings
from sessinit.conventions.leaf_names import role_of
from sessinit.core.errors import some
from sessinit.originals.activations import Activation, layer_error
from sessinit.originals.recording import Use
from sessinit.originals.trace import LayerTrace
from sessinit.porting.candidates import CandidateFinder, Visit
from sessinit.porting.causes import relations
from sessinit.porting.causes.gap import Finding, Gap, before_its_zeros
from sessinit.porting.claims import Claims
from sessinit.porting.counterparts import PairedLayer, family_by, family_of, family_of_layer
from sessinit.transforms.regroup import size_of


def other_sequence(paired: PairedLayer, use: Use, gap: Gap) -> Iterator[Finding]:
    """Its shapes do not fit, because one side has a layer more at this place, or two in the other order."""
    layer = paired.layer
    if paired.candidate:
        return
    family = family_of(use)
    ours = {each.call.node for each in gap.trace.layers if each.variables and family_of_layer(each) == family}
    theirs = [other for other in gap.recording.uses if family_of(other) == family]
    following = theirs[theirs.index(use) + 1 :][:1]
    fits_the_following = _has_the_shapes(paired.visit, following, gap)
    if len(ours) > len(theirs) and paired.is_spare:
        cause = (
            f"Only the model runs {layer.name}: the original gives this value to {use.name}, which a later layer fits."
        )
        yield Finding(layer.name, cause, "Remove it, or ignore= it if it is new.")
    if len(ours) < len(theirs) and fits_the_following:
        cause = f"Only the original runs {use.name} before {following[0].name}, whose shapes {layer.name} has."
        yield Finding(layer.name, cause, "Add that layer to the model.")
    later = next((each for each in gap.trace.layers[layer.end :] if each.variables and each.call.node in ours), None)
    if fits_the_following and later and _has_the_shapes(Visit(later.variables, later.inputs, True), [use], gap):
        cause = f"The order of the layers differs: {layer.name} has the shapes of {following[0].name}, and {later.name}"
        yield Finding(layer.name, f"{cause} those of {use.name}, which the original runs first.", "Exchange the two.")


def _has_the_shapes(visit: Visit, uses: list[Use], gap: Gap) -> bool:
    return any(candidate.is_whole for candidate in CandidateFinder(visit, Claims(gap.recording)).of(uses))


def shapes(paired: PairedLayer, use: Use) -> Iterator[Finding]:
    layer = paired.layer
    if paired.candidate is None:
        ours = some(f"{variable.leaf} {variable.sizes}" for variable in layer.variables)
        theirs = some(f"{role} {value.shape}" for role, value in use.values.items())
        cause = f"The shapes differ: {layer.name} has {ours}, and its counterpart {use.name} has {theirs}."
        if found := list(layer_settings.differences(_without(layer.settings, "axes", "epsilon"), use.settings)):
            cause = f"{layer_settings.sentence(layer.name, use.name, found)} {cause}"
        yield Finding(layer.name, cause, "Build it as the original has it, or ignore= it if it is a new head.")


def _without(stated: Settings, *names: str) -> Settings:
    return {name: value for name, value in stated.items() if name not in names}


def weights(paired: PairedLayer, use: Use) -> Iterator[Finding]:
    name = paired.layer.name
    if paired.is_shuffled or _agrees_transposed(paired, use):
        cause = f"The kernel of {name} is transposed or reordered: it has the values of {use.name} at other places."
        yield Finding(name, cause, "Load it with PortFrom, which finds the layout.")
    elif not paired.holds_its_values:
        cause = f"{name} was never loaded, or got other values: its weights are not those of {use.name}."
        yield Finding(name, cause, "Load it, for instance with PortFrom.")


def _agrees_transposed(paired: PairedLayer, use: Use) -> bool:
    """A square matrix of a module that does not state its layout can be held either way."""
    layer, kernel, expected = paired.layer, paired.visit.kernel, use.output
    if not (kernel and expected and layer.given and layer.plain):
        return False
    if kernel.kernel.sizes != layer.given.array.shape[-1:] * 2:
        return False
    matrix = layer.runner.target.writer.read(kernel.kernel)
    turned = layer.plain.array + layer.given.array @ (matrix.T - matrix)
    return layer_error(Activation(turned), expected) < 1e-3


def parameters_and_settings(paired: PairedLayer, use: Use, gap: Gap) -> Iterator[Finding]:
    """The parameters and the settings that only one of the two has."""
    layer = paired.layer
    roles = {role_of(variable.leaf) for variable in layer.variables}
    # Another kind of norm has other parameters, and the kind is the cause.
    is_same_kind = all(each.setting != "norm" for each in layer_settings.differences(layer.settings, use.settings))
    for role, setting in (
        ("bias", "center=True" if family_of(use) == "norm" else "use_bias=True"),
        ("weight", "scale=True"),
    ):
        names = [name for name in use.values if name == role or (role == "bias" and name.startswith("bias_"))]
        neutral = float(role == "weight")
        matters = any((gap.recording.compute(use.values[name]) != neutral).any() for name in names)
        if paired.is_known and is_same_kind and role not in roles and matters:
            cause = f"{layer.name} has no {role}, and its counterpart {use.name} has one."
            yield Finding(layer.name, cause, f"Build it with {setting}.")
    yield from other_settings(layer, use.name, _in_our_layout(use, layer), use.given, gap)


def _in_our_layout(use: Use, layer: LayerTrace) -> Settings:
    """The counterpart's settings, with its axes as they are numbered in the model's input."""
    stated, ours = _without(use.settings, "axes"), layer.given
    if "axes" not in use.settings or not ours or not use.given or use.given.array.ndim != ours.array.ndim:
        return stated
    theirs, rank = use.given.array, ours.array.ndim
    for order in ([*range(rank)], [0, *range(2, rank), 1]):
        turned = theirs.transpose(order)
        if turned.shape == ours.array.shape and np.allclose(turned, ours.array, 0.01, 0.01 * ours.typical_size):
            return {**stated, "axes": tuple(sorted(order.index(axis) for axis in _axes(use.settings, rank)))}
    return stated


def _axes(stated: Settings, rank: int) -> tuple[int, ...]:
    return tuple(sorted(int(axis) % rank for axis in np.atleast_1d(stated["axes"])))


def other_settings(
    layer: LayerTrace, other: str, theirs: Settings, given: Activation | None, gap: Gap
) -> Iterator[Finding]:
    ours = layer.settings
    if "axes" in ours and layer.given:
        ours = {**ours, "axes": _axes(ours, layer.given.array.ndim)}
    found = list(layer_settings.differences(ours, theirs))
    # An epsilon that differs changes little, so it is the cause only if nothing else differs.
    if main := [difference for difference in found if difference.setting != "epsilon"]:
        yield Finding(
            layer.name, layer_settings.sentence(layer.name, other, main), "Build it with the original's setting."
        )
    yield from _padding(layer, other, theirs, given, gap)
    if found:
        remedy = f"Set the attribute `epsilon = {found[-1].theirs}` on it, and on the other layers like it."
        yield Finding(layer.name, layer_settings.sentence(layer.name, other, found), remedy)


def _padding(layer: LayerTrace, other: str, theirs: Settings, given: Activation | None, gap: Gap) -> Iterator[Finding]:
    last = gap.trace.padding_before(layer)
    unpadded = (last or layer).call.input_shape
    ours, its = (
        layer_settings.pads(layer.settings, layer.call.input_shape[1:-1]),
        layer_settings.pads(theirs, unpadded[1:-1]),
    )
    if not ours or not its or not given:
        return
    if last:
        ours = _summed(ours, np.reshape(last.settings["padding"], (-1, 2)).tolist())
    if "pooling" not in theirs and (before := before_its_zeros(given, gap.recording)):
        its, given = _summed(its, relations.padding_between(before.array, given.array)[2:]), before  # channels first
    if given.array.size != math.prod(unpadded):  # one of the two has been padded in a way that was not seen
        return
    remedy = 'Put a ZeroPadding layer with the original\'s amounts before a "valid" layer.'
    if layer.settings.get("kind") == "transposed convolution":
        remedy = 'Put a Cropping layer with the original\'s amounts after a "valid" layer.'
    is_padded = any(map(any, its))
    if ours != its:
        mine, its_own = (layer_settings.plain(tuple(pads)) for pads in (ours, its))
        cause = f"The padding differs: {layer.name} has {mine}, and {other} has {its_own}"
        yield Finding(layer.name, f"{cause} before and after each axis.", remedy)
    elif is_padded and not last and theirs.get("count_include_pad"):
        yield Finding(layer.name, f"{other} counts the padding in its average, and {layer.name} does not.", remedy)
    elif is_padded and last and layer.settings.get("pooling") == "max":
        cause = f"The padding differs: {layer.name} takes the maximum over added zeros, and {other} does not."
        yield Finding(layer.name, cause, "Pad with a very low number in place of zero.")


def _summed(pads: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    return [(a + c, b + d) for (a, b), (c, d) in zip(pads, others, strict=False)]


def recent_layers(gap: Gap) -> Iterator[Finding]:
    """Those whose output the original does not show, and the attention that a projection belongs to."""
    for paired in gap.recent_and_own:
        if paired.use and paired.candidate:
            layer, ours = paired.layer, {"heads": paired.layer.settings.get("heads")}
            if ours["heads"] and (found := list(layer_settings.differences(ours, paired.use.settings))):
                name = layer.parent.name if layer.parent else layer.name
                cause = layer_settings.sentence(name, paired.use.name.rpartition(".")[0] or "the original", found)
                yield Finding(name, cause, "Build it with the original's number of heads.")
            if paired.error is None and paired is not gap.at and not gap.is_in_the_original(layer.output):
                yield from parameters_and_settings(paired, paired.use, gap)


def layer_of_the_model_alone(gap: Gap) -> Iterator[Finding]:
    layer = gap.at and gap.at.layer
    if layer and surplus(gap, family_of_layer(layer)) >= _size_of(layer) and gap.is_in_the_original(gap.ours):
        cause = f"Only the model runs {gap.name}: the original has this value, and gives it to no such layer."
        yield Finding(gap.name, cause, "Remove it.")


def surplus(gap: Gap, family: str) -> int:
    """How many more weights the model has than the original in layers of one family, biases aside."""
    layers = {each.call.node: each for each in gap.trace.layers if each.variables}
    ours = sum(size for layer in layers.values() for own, size in _sizes_by_family(layer) if own == family)
    groups = {tuple(use.values.values()) for use in gap.recording.uses if family_of(use) == family}
    return ours - sum(max(size_of(value) for value in group) for group in groups)


def _sizes_by_family(layer: LayerTrace) -> list[tuple[str, int]]:
    """The variables of a layer of the author's own count one by one, as the original's free parameters do."""
    if "kind" in layer.settings:
        return [(family_of_layer(layer), _size_of(layer))]
    shapes = [v.sizes for v in layer.variables if role_of(v.leaf) not in ("bias", "mean", "variance")]
    return [(family_by(None, [shape]), math.prod(shape)) for shape in shapes]


def _size_of(layer: LayerTrace) -> int:
    return max(math.prod(variable.sizes) for variable in layer.variables)


def unloaded_parameters(gap: Gap) -> Iterator[Finding]:
    for paired in gap.recent:
        given = paired.layer.given
        if not paired.holds_its_values and (not given or not given.is_float or gap.is_in_the_original(given)):
            own = some(f"{variable.leaf} {variable.sizes}" for variable in paired.layer.variables)
            cause = f"{gap.unexplained().cause} The values of {own} in {paired.layer.name} are none of the original's."
            yield Finding(paired.layer.name, cause, "Check their shapes, and the code that uses them.")


def layers_passed_over(gap: Gap) -> Iterator[Finding]:
    """The original runs layers here for which the model has no weights. No experiment shows that they are the cause."""
    since = max((each.use.time for each in gap.earlier if each.use), default=-1)
    if names := [use.name for use in gap.passed_over if use.time > since and surplus(gap, family_of(use)) < 0]:
        place = gap.unexplained()
        yield place._replace(cause=f"{place.cause} There only the original runs {some(dict.fromkeys(names))}.")
