"""Why two models differ where they first do.

A cause is stated only if it has been checked: a setting or a shape that both sides state and that differs, or a change
that makes the activations agree. Each function here is one way to check, and yields nothing if it finds nothing.
"""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sessinit.backends.keras.layer_calls import arrays_in
from sessinit.core.errors import some
from sessinit.core.value import known_shape
from sessinit.originals import settings
from sessinit.originals.activations import Activation, aligned, fits, layer_error
from sessinit.originals.recording import Operation, Use, role_of
from sessinit.originals.settings import Settings
from sessinit.porting import relations
from sessinit.porting.candidates import CandidateFinder
from sessinit.porting.claims import Claims
from sessinit.porting.counterparts import PairedLayer, family_of, family_of_layer
from sessinit.porting.experiments import Gap, Site
from sessinit.porting.layer_trace import Change, LayerTrace
from sessinit.porting.relations import NO_ACTIVATION

MEND = "Make the model do as the original does there."
_MERGES = {"adds": operator.add, "multiplies": operator.mul, "averages": lambda a, b: (a + b) / 2}
_LARGEST_ATTENTION = 1 << 18  # scores for each head


class Finding(NamedTuple):
    first: str  # the layer to look at
    cause: str
    remedy: str = MEND
    is_checked: bool = True  # otherwise it only says where the runs part


def within(gap: Gap) -> Finding:
    """Explain a layer that is given the original's values, and gives others."""
    paired = gap.at
    assert paired
    name = paired.layer.name
    if paired.use is None:
        cause = f"Only the model runs {name}: the original has no layer of its kind left."
        return Finding(name, cause, "Remove it, or ignore= it if it is new.")
    ways = (
        _other_count(paired, gap),
        _shapes(paired),
        _weights(paired),
        _stated(paired, gap),
        _order(gap),
        _mode(paired, gap),
    )
    cause = f"{name} computes something else than {paired.use.name}, from the same input and weights."
    return next(itertools.chain(*ways), Finding(name, cause, is_checked=False))


def before(gap: Gap) -> Finding:
    """Explain a difference that arises after the last layer that agrees."""
    ways: list[Callable[[Gap], Iterator[Finding]]] = [
        _recent_layers,
        _activation_at_another_place,
        _activation,
        _operations,
        _pooling,
        _changed_calls,
        _order,
        _other_value,
        _one_sided_weights,
        _attention,
        _linear,
        _activation_before_a_sum,
        _merge,
        _last_step,
        _other_result,
        _unloaded_parameters,
    ]
    return next((finding for way in ways for finding in way(gap)), None) or _place(gap)


def _place(gap: Gap) -> Finding:
    measured = [each.layer for each in reversed(gap.earlier) if (each.error, each.input_error) != (None, None)]
    if not gap.at and len(gap.trace.outputs.tensors) > 1:  # the last layers may belong to other heads
        measured = list(itertools.dropwhile(lambda layer: gap.key not in gap.trace.outputs_behind(layer), measured))
    cause = f"The difference arises between {measured[0].name if measured else 'the input'} and {gap.name}."
    if gap.theirs and all(gap.ours.array.size != theirs.array.size for theirs in gap.theirs):
        cause += f" There the model has the shape {gap.ours.array.shape}, and the original {gap.theirs[0].array.shape}."
    return Finding(gap.name, cause, "Compare the code of the two models there.", is_checked=False)


# A layer and its counterpart


def _other_count(paired: PairedLayer, gap: Gap) -> Iterator[Finding]:
    """Its shapes do not fit, because one side has a layer more at this place."""
    layer, use = paired.layer, paired.use
    assert use
    if paired.candidate:
        return
    family = family_of(use)
    ours = {each.call.node for each in gap.trace.layers if each.variables and family_of_layer(each) == family}
    theirs = [other for other in gap.recording.uses if family_of(other) == family]
    finder = CandidateFinder(paired.visit, Claims(gap.recording))
    following = theirs[theirs.index(use) + 1 :][:1]
    if len(ours) > len(theirs) and paired.is_spare:
        cause = (
            f"Only the model runs {layer.name}: the original gives this value to {use.name}, which a later layer fits."
        )
        yield Finding(layer.name, cause, "Remove it, or ignore= it if it is new.")
    if len(ours) < len(theirs) and any(candidate.is_whole for candidate in finder.of(following)):
        cause = f"Only the original runs {use.name} before {following[0].name}, whose shapes {layer.name} has."
        yield Finding(layer.name, cause, "Add that layer to the model.")


def _shapes(paired: PairedLayer) -> Iterator[Finding]:
    layer, use = paired.layer, paired.use
    assert use
    if paired.candidate is None:
        ours = some(f"{variable.leaf} {variable.sizes}" for variable in layer.variables)
        theirs = some(f"{role} {value.shape}" for role, value in use.values.items())
        cause = f"The shapes differ: {layer.name} has {ours}, and its counterpart {use.name} has {theirs}."
        if found := list(settings.differences(_without(layer.settings, "axes", "epsilon"), use.settings)):
            cause = f"{settings.sentence(layer.name, use.name, found)} {cause}"
        yield Finding(layer.name, cause, "Build it as the original has it, or ignore= it if it is a new head.")


def _without(stated: Settings, *names: str) -> Settings:
    return {name: value for name, value in stated.items() if name not in names}


def _weights(paired: PairedLayer) -> Iterator[Finding]:
    name, use = paired.layer.name, paired.use
    assert use
    if paired.is_shuffled or _agrees_transposed(paired):
        cause = f"The kernel of {name} is transposed or reordered: it has the values of {use.name} at other places."
        yield Finding(name, cause, "Load it with PortFrom, which finds the layout.")
    elif not paired.holds_its_values:
        cause = f"{name} was never loaded, or got other values: its weights are not those of {use.name}."
        yield Finding(name, cause, "Load it, for instance with PortFrom.")


def _agrees_transposed(paired: PairedLayer) -> bool:
    """A square matrix of a module that does not state its layout can be held either way."""
    layer, kernel, expected = paired.layer, paired.visit.kernel, paired.use and paired.use.output
    if (
        not (kernel and expected and layer.given and layer.plain)
        or kernel.kernel.sizes != layer.given.array.shape[-1:] * 2
    ):
        return False
    matrix = layer.runner.target.writer.read(kernel.kernel)
    turned = layer.plain.array + layer.given.array @ (matrix.T - matrix)
    return layer_error(Activation(turned), expected) < 1e-3


def _stated(paired: PairedLayer, gap: Gap) -> Iterator[Finding]:
    """The parameters and the settings that only one of the two has."""
    layer, use = paired.layer, paired.use
    assert use
    roles = {role_of(variable.leaf) for variable in layer.variables}
    for role, setting in (
        ("bias", "center=True" if family_of(use) == "norm" else "use_bias=True"),
        ("weight", "scale=True"),
    ):
        names = [name for name in use.values if name == role or (role == "bias" and name.startswith("bias_"))]
        neutral = float(role == "weight")
        matters = any((gap.recording.compute(use.values[name]) != neutral).any() for name in names)
        if paired.is_known and role not in roles and matters:
            cause = f"{layer.name} has no {role}, and its counterpart {use.name} has one."
            yield Finding(layer.name, cause, f"Build it with {setting}.")
    yield from _settings(layer, use.name, _in_our_layout(use, layer), use.inputs[0] if use.inputs else None, gap)


def _in_our_layout(use: Use, layer: LayerTrace) -> Settings:
    """The counterpart's settings, with its axes as they are numbered in the model's input."""
    stated, ours = _without(use.settings, "axes"), layer.given
    if "axes" not in use.settings or not ours or not use.inputs or use.inputs[0].array.ndim != ours.array.ndim:
        return stated
    theirs, rank = use.inputs[0].array, ours.array.ndim
    for order in ([*range(rank)], [0, *range(2, rank), 1]):
        turned = theirs.transpose(order)
        if turned.shape == ours.array.shape and np.allclose(turned, ours.array, 0.01, 0.01 * ours.typical_size):
            return {**stated, "axes": tuple(sorted(order.index(axis) for axis in _axes(use.settings, rank)))}
    return stated


def _axes(stated: Settings, rank: int) -> tuple[int, ...]:
    return tuple(sorted(int(axis) % rank for axis in np.atleast_1d(stated["axes"])))


def _settings(layer: LayerTrace, other: str, theirs: Settings, given: Activation | None, gap: Gap) -> Iterator[Finding]:
    ours = layer.settings
    if "axes" in ours and layer.given:
        ours = {**ours, "axes": _axes(ours, layer.given.array.ndim)}
    found = list(settings.differences(ours, theirs))
    # An epsilon that differs changes little, so it is the cause only if nothing else differs.
    if main := [difference for difference in found if difference.setting != "epsilon"]:
        yield Finding(layer.name, settings.sentence(layer.name, other, main), "Build it with the original's setting.")
    yield from _padding(layer, other, theirs, given, gap)
    if found:
        remedy = f"Set the attribute `epsilon = {found[-1].theirs}` on it, and on the other layers like it."
        yield Finding(layer.name, settings.sentence(layer.name, other, found), remedy)


def _padding(layer: LayerTrace, other: str, theirs: Settings, given: Activation | None, gap: Gap) -> Iterator[Finding]:
    shape = layer.call.input_shape
    ours = settings.pads(layer.settings, shape[1:-1])
    last = gap.trace.padding_before(layer)
    unpadded = last.call.input_shape if last else shape
    its = settings.pads(theirs, unpadded[1:-1])
    pad = next((each for each in gap.recording.operations if each.output is given), None)
    if its and given and pad and pad.given and pad.settings.get("padding_mode") == "zeros" and "pooling" not in theirs:
        added = relations.padding_between(pad.given.array, given.array)[2:]  # by F.pad, so the channels are first
        its, given = [(a + c, b + d) for (a, b), (c, d) in zip(its, added, strict=False)], pad.given
    # Otherwise one of the two has been padded in a way that was not seen.
    if not ours or not its or not given or given.array.size != math.prod(unpadded):
        return
    if last:
        ours = [
            (a + c, b + d)
            for (a, b), (c, d) in zip(ours, np.reshape(last.settings["padding"], (-1, 2)).tolist(), strict=False)
        ]
    remedy = 'Put a ZeroPadding layer with the original\'s amounts before a "valid" layer.'
    if layer.settings.get("kind") == "transposed convolution":
        remedy = 'Put a Cropping layer with the original\'s amounts after a "valid" layer.'
    if ours != its:
        mine, its_own = (settings.plain(tuple(pads)) for pads in (ours, its))
        cause = f"The padding differs: {layer.name} has {mine}, and {other} has {its_own}"
        yield Finding(layer.name, f"{cause} before and after each axis.", remedy)
    elif theirs.get("count_include_pad") and not last and any(map(any, its)):
        yield Finding(layer.name, f"{other} counts the padding in its average, and {layer.name} does not.", remedy)
    elif last and layer.settings.get("pooling") == "max" and any(map(any, its)):
        cause = f"The padding differs: {layer.name} takes the maximum over added zeros, and {other} does not."
        yield Finding(layer.name, cause, "Pad with a very low number in place of zero.")


def _mode(paired: PairedLayer, gap: Gap) -> Iterator[Finding]:
    call, expected = paired.layer.call, paired.use and paired.use.output
    if expected and call.arguments[1].get("training"):
        outputs = gap.trace.runner.activations_in(_with_keyword("training", False)(call))
        if gap.same(outputs[0], expected):
            yield _in_training_mode(paired.layer)


def _in_training_mode(layer: LayerTrace) -> Finding:
    return Finding(
        layer.name, f"{layer.name} is called with training=True.", "Pass the model's own `training` on to it."
    )


def _with_keyword(name: str, value: object) -> Change:
    return lambda call: call.function(*call.arguments[0], **{**call.arguments[1], name: value})


# The calls between two layers


def _recent_layers(gap: Gap) -> Iterator[Finding]:
    """Those whose output the original does not show, and the attention that a projection belongs to."""
    for paired in (*gap.recent, *filter(None, [gap.at])):
        if paired.use and paired.candidate:
            layer, ours = paired.layer, {"heads": paired.layer.settings.get("heads")}
            if ours["heads"] and (found := list(settings.differences(ours, paired.use.settings))):
                name = layer.parent.name if layer.parent else layer.name
                cause = settings.sentence(name, paired.use.name.rpartition(".")[0] or "the original", found)
                yield Finding(name, cause, "Build it with the original's number of heads.")
            if paired.error is None and paired is not gap.at and not gap.is_in_the_original(layer.output):
                yield from _stated(paired, gap)


def _differing_activation(source: LayerTrace, first: str, mine: str, its: str) -> Finding:
    if mine == NO_ACTIVATION:
        return Finding(first, f"An activation is missing after {source.name}: the original applies {its}.", "Add it.")
    cause = f"The activation after {source.name} differs: the model applies {mine}, and the original {its}."
    is_own = source.activates and first == source.name
    return Finding(first, cause, "Set the layer's attribute `activation` to the original's." if is_own else MEND)


def _activation(gap: Gap) -> Iterator[Finding]:
    """Both values are functions of a recent layer's output, perhaps times another's."""
    sources = [each.layer for each in reversed(gap.earlier[-3:]) if each.layer.plain]
    ours = gap.ours.array
    plains = [(layer, layer.plain.array) for layer in sources if layer.plain and layer.plain.array.shape == ours.shape]
    layouts = [layout for theirs in gap.theirs for layout in aligned(ours, theirs.array)]
    for (source, x), theirs in itertools.product(plains, layouts):
        for gate in (None, *(other for layer, other in plains if layer is not source)):
            mine = relations.activation_between(x, ours, gate)
            its = mine and relations.activation_between(x, theirs, gate)
            if its and its != mine:
                applying = (each for each in gap.window if each.index >= source.index and _applies(each, mine))
                first = gap.name if mine == NO_ACTIVATION else next(applying, source).name
                yield _differing_activation(source, first, mine, its)


def _activation_at_another_place(gap: Gap) -> Iterator[Finding]:
    """One side applies an activation before the layer, and the other the same one after it."""
    if not gap.at or not gap.at.use or family_of(gap.at.use) != "norm" or not gap.theirs:
        return
    layer, use, ours = gap.at.layer, gap.at.use, gap.ours.array
    after = [each for each in gap.recording.operations if use.output and each.given and each.output]
    after = [each for each in after if use.output and each.given and gap.same(each.given, use.output)]
    its_next = {relations.activation_between(o.given.array, o.output.array) for o in after if o.given and o.output}
    for theirs in aligned(ours, gap.theirs[0].array):
        mine, its = relations.activation_between(theirs, ours), relations.activation_between(ours, theirs)
        if mine and mine in its_next:
            cause = f"The order differs: the model applies {mine} before {layer.name}, and the original after it."
            yield Finding(layer.name, cause, "Exchange the two.")
        if its and any(_applies(each, its) for each in gap.trace.layers[layer.end : layer.end + 1]):
            cause = f"The order differs: the model applies {its} after {layer.name}, and the original before it."
            yield Finding(layer.name, cause, "Exchange the two.")


def _activation_before_a_sum(gap: Gap) -> Iterator[Finding]:
    """The model has f(a) + b, and the original f(a + b)."""
    values = [site for site in gap.sites[-8:] if site.value.array.shape == gap.ours.array.shape]
    layouts = [layout for theirs in gap.theirs for layout in aligned(gap.ours.array, theirs.array)]
    for (branch, other), theirs in itertools.product(itertools.permutations(values[-5:], 2), layouts):
        a, b = branch.value.array, other.value.array
        its = relations.activation_between(a + b, theirs)
        if its not in ("", NO_ACTIVATION) and relations.activation_between(a, gap.ours.array - b) == its:
            cause = f"The order differs: the model applies {its} before it adds {other.name}, and the original after."
            yield Finding(branch.layer.name, cause, "Apply the activation to the sum.")


def _merge(gap: Gap) -> Iterator[Finding]:
    """Both values merge the same two in different ways. Operators are no layers, so no call can be changed."""
    ours = gap.ours.array
    values = {site.name: site.value.array for site in gap.sites if site.value.array.shape == ours.shape}
    for operation in gap.recording.operations:
        if operation.output and fits(gap.ours, operation.output) and (site := gap.site_of(operation.given)):
            values |= {f"the {operation.name} of {site.name}": a for a in aligned(ours, operation.output.array)}
    layouts = [layout for theirs in gap.theirs for layout in aligned(ours, theirs.array)]
    for (first, a), (second, b) in itertools.combinations(list(values.items())[-8:], 2):
        if mine := relations.merge_between(a, b, ours):
            for its in {relations.merge_between(a, b, theirs) for theirs in layouts} - {"", mine}:
                yield Finding(
                    gap.name, f"The model takes the {mine} of {first} and {second}, and the original their {its}."
                )


def _last_step(gap: Gap) -> Iterator[Finding]:
    """One side's value is a known function of the other's."""
    ours = gap.ours.array
    for theirs in (layout for each in gap.theirs for layout in aligned(ours, each.array)):
        for side, x, y, remedy in (("original", ours, theirs, "Add it."), ("model", theirs, ours, "Remove it.")):
            function = relations.activation_between(x, y)
            if function not in ("", NO_ACTIVATION) and len(np.unique(y)) > 3:  # many functions fit a few values
                yield Finding(gap.name, f"Only the {side} applies {function} just before {gap.name}.", remedy)


def _other_result(gap: Gap) -> Iterator[Finding]:
    """A layer gives several results, such as an LSTM's states, and the two sides go on with different ones."""
    for layer in gap.window:
        results = gap.trace.runner.activations_in(layer.result)
        mine = [index for index, result in enumerate(results) if gap.same(result, gap.ours)]
        its = [index for index, result in enumerate(results) if gap.is_closed_by(result)]
        if mine and its:
            cause = f"At {gap.name} the model has result {mine[0]} of {layer.name}, and the original result {its[0]}."
            yield Finding(layer.name, cause)


def _pooling(gap: Gap) -> Iterator[Finding]:
    """Both values sum up the positions of a recent one, in different ways."""
    for site, theirs in itertools.product(gap.sites[:-5:-1], gap.theirs):
        mine, its = (relations.pooling_between(site.value.array, value.array) for value in (gap.ours, theirs))
        if mine and its and mine != its:
            cause = f"The pooling differs: the model takes the {mine} of {site.name}, and the original its {its}."
            yield Finding(gap.name, cause)


def _applies(layer: LayerTrace, activation: str) -> bool:
    given = layer.plain if layer.activates else layer.given
    if not layer.is_leaf or not given or not layer.output:
        return False
    return relations.activation_between(given.array, layer.output.array) == activation


def _operations(gap: Gap) -> Iterator[Finding]:
    """The original treats one of the model's values in a way that the model does not. Try its result in the model."""
    for operation in gap.recording.operations:
        source = gap.site_of(operation.given)
        if source and operation.output and not gap.site_of(operation.output):
            yield from _operation(gap, operation, source)


def _operation(gap: Gap, operation: Operation, source: Site) -> Iterator[Finding]:
    assert operation.given and operation.output
    its = relations.activation_between(operation.given.array, operation.output.array)
    later = [site for site in gap.sites[gap.sites.index(source) + 1 :] if not gap.is_in_the_original(site.value)]
    for site in later[:3]:
        layer, kind = site.layer, operation.settings.get("kind")
        takes_it = site.part == "output" and not layer.variables and layer.given is not None
        takes_it = takes_it and layer.given is not None and layer.given.distance(source.value) == 0
        if takes_it and kind and layer.settings.get("kind") == kind:
            yield from _settings(layer, operation.name, operation.settings, operation.given, gap)
        mine = relations.activation_between(source.value.array, site.value.array)
        if (takes_it or mine) and _closes_with(gap, site, operation.output):
            if mine and its:
                yield _differing_activation(source.layer, layer.name, mine, its)
            cause = (
                f"The model applies {mine or layer.name} to {source.name}, and the original {its or operation.name}."
            )
            yield Finding(layer.name, cause)
    is_direct = gap.same(gap.ours, source.value) and gap.is_closed_by(operation.output)
    if is_direct or _closes_with(gap, source, operation.output):
        if its:
            yield _differing_activation(source.layer, gap.name, NO_ACTIVATION, its)
        mode = operation.settings.get("padding_mode") if operation.settings.get("kind") == "padding" else None
        what = f"{operation.name}, with the padding mode {mode}," if mode else operation.name
        yield Finding(gap.name, f"Only the original runs {what} on {source.name}.", "Add that step to the model.")


def _closes_with(gap: Gap, site: Site, theirs: Activation) -> bool:
    array = theirs.array
    layouts = list(aligned(site.value.array, array)) or [np.moveaxis(array, 1, -1) if array.ndim > 2 else array]
    return any(gap.closes_with(site.holding(layout)) for layout in layouts)


def _changed_calls(gap: Gap) -> Iterator[Finding]:
    """Make one call in another way: with a switch turned, with its inputs reversed, not at all, or as its neighbour."""
    for layer in reversed(gap.window):
        for change, finding in _changes(layer, gap):
            if gap.closes_with({layer.index: change}):
                yield finding
    for first, second in itertools.combinations((each.layer for each in gap.recent), 2):
        is_alike = [v.sizes for v in first.variables] == [v.sizes for v in second.variables]
        if is_alike and first.given and second.given and first.is_leaf and not first.given.distance(second.given):
            sites = [
                Site(each, "plain" if each.activates else "output", each.plain)
                for each in (first, second)
                if each.plain
            ]
            if gap.closes_with(sites[0].holding(sites[-1].value.array) | sites[-1].holding(sites[0].value.array)):
                cause = f"{first.name} and {second.name} have each other's weights, or each other's places."
                yield Finding(first.name, cause, "Exchange the two.")


def _changes(layer: LayerTrace, gap: Gap) -> Iterator[tuple[Change, Finding]]:
    name, (arguments, keywords) = layer.name, layer.call.arguments
    parts = arguments[0] if arguments and isinstance(arguments[0], (list, tuple)) else ()
    if keywords.get("training") and layer.is_leaf:
        yield _with_keyword("training", False), _in_training_mode(layer)
    if "use_causal_mask" in inspect.signature(layer.call.function).parameters:
        is_causal = bool(keywords.get("use_causal_mask"))
        cause = f"Only the {'model' if is_causal else 'original'} has a causal mask in {name}."
        finding = Finding(name, cause, f"Call it with use_causal_mask={not is_causal}.")
        yield _with_keyword("use_causal_mask", not is_causal), finding
    if not layer.is_leaf or not layer.given or not layer.output:
        return
    if len(parts) > 1 and not layer.variables:
        cause = f"{name} takes its inputs in the reverse order of the original's."
        yield (lambda call: call.with_input(parts[::-1]).proceed()), Finding(name, cause, "Reverse their order.")
    if gap.is_in_the_original(layer.output):
        return
    if len(parts) == 2 and not layer.variables:
        for verb, merge in _MERGES.items():
            cause = (
                f"The original {verb} the inputs of {name}, and the model's {type(layer.call.layer).__name__} does not."
            )
            yield functools.partial(lambda merge, call: merge(*parts), merge), Finding(name, cause)
    elif layer.activates and layer.plain:
        mine = relations.activation_between(layer.plain.array, layer.output.array) or "an activation"
        yield (lambda call: layer.before_activation), _differing_activation(layer, name, mine, NO_ACTIVATION)
    elif not layer.variables and arguments and not parts:
        mine = relations.activation_between(layer.given.array, layer.output.array)
        if mine != NO_ACTIVATION:
            cause = f"Only the model runs {name} ({mine or type(layer.call.layer).__name__})."
            yield (lambda call: arguments[0]), Finding(name, cause, "Remove it.")


def _order(gap: Gap) -> Iterator[Finding]:
    if not gap.is_reordered:
        return
    ours = gap.ours.array
    layouts = (layout for theirs in gap.theirs for layout in aligned(ours, theirs.array))
    how = next(filter(None, (relations.reordering(ours, layout) for layout in layouts)), "")
    if gap.at:  # a concatenation may be the source of it
        yield from (each for each in _changed_calls(gap) if "order" in each.cause)
    holds = f"{gap.name} {'is given' if gap.at else 'has'} the original's values in another order" + (
        how and f": {how}"
    )
    if "interleaved" in how and ours.ndim == 2 and any(len(layer.call.input_shape) > 2 for layer in gap.window):
        remedy = "Reorder its kernel with transforms.flatten_to_channels_last(), or load it with PortFrom."
        yield Finding(gap.name, f"The flatten order differs. {holds}.", remedy)
    if not gap.earlier:
        yield Finding(gap.name, f"The input layout differs. {holds}.", "Pass the model's own form as model_inputs=.")
    yield Finding(gap.name, f"{holds}.")


def _other_value(gap: Gap) -> Iterator[Finding]:
    """The layer is connected to another value than its counterpart is, or holds another layer's weights."""
    paired = gap.at
    if paired and paired.use and paired.by_input and paired.by_input is not paired.use and paired.holds_its_values:
        cause = f"{gap.name} holds the weights of {paired.use.name}, but is given the input of {paired.by_input.name}."
        yield Finding(gap.name, cause, "Check the order of the layers, or load the model with PortFrom.")
    for theirs in gap.theirs[:1]:
        if right := gap.site_of(theirs):
            mine = gap.site_of(gap.ours)
            given = mine.name if mine else "another value"
            yield Finding(gap.name, f"At {gap.name} the model has {given}, where the original has {right.name}.")


def _one_sided_weights(gap: Gap) -> Iterator[Finding]:
    """A layer with weights that only one side runs at this place."""
    claimed = {claim.use for each in gap.earlier if each.candidate for claim in each.candidate.claims}
    passed = gap.at.passed_over if gap.at else [use for use in gap.recording.uses if use not in claimed]
    for use in passed:
        site = gap.site_of(use.inputs[0]) if use.inputs and use.output else None
        if site and use.output and _surplus(gap, family_of(use)) < 0 and _closes_with(gap, site, use.output):
            cause = f"Only the original runs {use.name} ({use.settings.get('kind', 'a layer')}) on {site.name}."
            yield Finding(gap.name, cause, "Add that layer to the model.")
        if site and gap.at and _surplus(gap, family_of(use)) == 0 and family_of(use) == "norm":
            cause = f"The order of the layers differs: the original runs {use.name} on {site.name}, before {gap.name}."
            yield Finding(gap.name, cause)
    if gap.at and _surplus(gap, family_of_layer(gap.at.layer)) > 0 and gap.is_in_the_original(gap.ours):
        cause = f"Only the model runs {gap.name}: the original has this value, and gives it to no such layer."
        yield Finding(gap.name, cause, "Remove it.")


def _surplus(gap: Gap, family: str) -> int:
    """How many more weights the model has than the original in layers of one family, biases aside."""
    layers = {each.call.node: each for each in gap.trace.layers if each.variables and family_of_layer(each) == family}
    ours = sum(max(math.prod(variable.sizes) for variable in each.variables) for each in layers.values())
    groups = {tuple(use.values.values()) for use in gap.recording.uses if family_of(use) == family}
    return ours - sum(max(math.prod(known_shape(value)) for value in group) for group in groups)


def _attention(gap: Gap) -> Iterator[Finding]:
    """Find the settings of the model's attention from its projections, and try each with one setting changed."""
    layers = [each.layer for each in (*gap.recent, *filter(None, [gap.at])) if family_of_layer(each.layer) == "product"]
    for position in reversed(range(1, len(layers))):
        last = layers[position]
        # As they are at the padded positions too, which an attention without a mask reads.
        outputs = [array for each in layers[max(position - 3, 0) : position] for array in arrays_in(each.result)[:1]]
        if not last.given or last.given.array.ndim < 3 or any(output.ndim < 3 for output in outputs):
            continue
        result, *flat = (array.reshape(*array.shape[:2], -1) for array in (last.given.array, *outputs))
        three = np.split(flat[-1], 3, -1) if flat and flat[-1].shape[-1] == 3 * result.shape[-1] else flat
        if [a.shape[::2] for a in three] != [result.shape[::2]] * 3 or three[0].shape[1] != result.shape[1]:
            continue
        if three[1].shape != three[2].shape or three[0].shape[1] * three[1].shape[1] > _LARGEST_ATTENTION:
            continue
        mask = next((mask for mask in gap.recording.padding.masks if mask.shape == three[1].shape[:2]), None)
        if ours := relations.attention_between(three, result, mask):
            for other in ours.neighbours(result.shape[-1], mask is not None):
                made = other.apply(three, mask).reshape(last.given.array.shape)
                if gap.at and last is gap.at.layer:
                    closes = gap.is_closed_by(gap.recording.padding.activation(made))
                else:
                    closes = gap.closes_with(Site(last, "given", last.given).holding(made))
                if closes:
                    yield Finding(last.name, f"In the attention before {last.name}, {ours.against(other)}.")


def _linear(gap: Gap) -> Iterator[Finding]:
    """A scale, a shift or an added term: at the gap itself, or before one of the original's operations."""
    terms = {site.name: site.value.array for site in reversed(gap.sites)}
    for use in gap.at.passed_over if gap.at else ():
        if use.output:
            terms[f"the output of its {use.name}"] = use.output.array
    for theirs in gap.theirs:
        for layout in aligned(gap.ours.array, theirs.array):
            if relation := relations.linear_relation(gap.ours.array, layout, terms):
                yield Finding(gap.name, f"Before {gap.name}, {relation}.")
    start = next((i for i, each in enumerate(gap.recording.operations) if gap.site_of(each.given)), 0)
    unmatched = (each.given for each in gap.recording.operations[start:] if each.given and not gap.site_of(each.given))
    for theirs, site in itertools.product(itertools.islice(unmatched, 4), gap.sites[:-5:-1]):
        for layout in aligned(site.value.array, theirs.array):
            relation = relations.linear_relation(site.value.array, layout, terms)
            if relation and gap.closes_with(site.holding(layout)):
                yield Finding(site.layer.name, f"At {site.name}, {relation}.")


def _unloaded_parameters(gap: Gap) -> Iterator[Finding]:
    for paired in gap.recent:
        given = paired.layer.given
        if not paired.holds_its_values and (not given or not given.is_float or gap.is_in_the_original(given)):
            shapes = some(f"{variable.leaf} {variable.sizes}" for variable in paired.layer.variables)
            cause = f"{_place(gap).cause} The values of {shapes} in {paired.layer.name} are none of the original's."
            yield Finding(paired.layer.name, cause, "Check their shapes, and the code that uses them.")
