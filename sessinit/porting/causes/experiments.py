"""Causes that an experiment shows: with one value or one call changed, the model agrees with the original."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sessinit.conventions import layer_settings
from sessinit.originals.activations import Activation, aligned, fits
from sessinit.originals.recording import Operation, Use
from sessinit.originals.trace import Change, LayerTrace
from sessinit.porting.causes import arithmetic, relations, stated
from sessinit.porting.causes.gap import Finding, Gap, Site, before_its_zeros
from sessinit.porting.causes.relations import NO_ACTIVATION
from sessinit.porting.counterparts import family_of

_MERGES = {"adds": operator.add, "multiplies": operator.mul, "averages": lambda a, b: (a + b) / 2}

Experiment = tuple[Change, Finding]  # what to try on one call, and what it shows if the runs then agree


# The original's value in the place of the model's


def operations(gap: Gap) -> Iterator[Finding]:
    """The original treats one of the model's values in a way that the model does not."""
    for operation in gap.recording.operations:
        source = gap.site_of(operation.given)
        if source and not gap.site_of(operation.output):
            yield from _other_step(gap, operation, source)
            yield from _missing_step(gap, operation, source)


def _other_step(gap: Gap, operation: Operation, source: Site) -> Iterator[Finding]:
    its = relations.activation_between(operation.given.array, operation.output.array)
    later = [site for site in gap.sites[gap.sites.index(source) + 1 :] if not gap.is_in_the_original(site.value)]
    # Fingerprints ignore zeros, so trying such a step would only show what leaving out the model's step does.
    only_adds_zeros = before_its_zeros(operation.output, gap.recording) is not None
    for site in later[:3]:
        layer, kind, takes_it = site.layer, operation.settings.get("kind"), _is_made_from(site, source)
        if takes_it and kind and layer.settings.get("kind") == kind:
            yield from stated.other_settings(layer, operation.name, operation.settings, operation.given, gap)
        mine = relations.activation_between(source.value.array, site.value.array)
        if (takes_it or mine) and not only_adds_zeros and _closes_with(gap, site, operation.output):
            if mine and its:
                yield arithmetic.differing_activation(source.layer, layer.name, mine, its, source.side)
            cause = (
                f"The model applies {mine or layer.name} to {source.name}, and the original {its or operation.name}."
            )
            yield Finding(layer.name, cause)


def _is_made_from(site: Site, source: Site) -> bool:
    """Whether it is what a layer without weights makes of the source."""
    return site.part == "output" and not site.layer.variables and source.value.matches(site.layer.given)


def _missing_step(gap: Gap, operation: Operation, source: Site) -> Iterator[Finding]:
    is_direct = gap.same(gap.ours, source.value) and gap.is_closed_by(operation.output)
    if is_direct or _closes_with(gap, source, operation.output):
        if its := relations.activation_between(operation.given.array, operation.output.array):
            yield arithmetic.differing_activation(source.layer, gap.name, NO_ACTIVATION, its, source.side)
        following = gap.trace.layers[gap.at.layer.end :][:1] if gap.at else []
        if any(layer.settings.get("kind", "") == operation.settings.get("kind") for layer in following):
            cause = f"The original runs {operation.name} before {gap.name}, and the model {following[0].name} after it."
            yield Finding(gap.name, cause, "Exchange the two.")
        mode = operation.settings.get("padding_mode") if operation.settings.get("kind") == "padding" else None
        what = f"{operation.name}, with the padding mode {mode}," if mode else operation.name
        yield Finding(gap.name, f"Only the original runs {what} on {source.name}.", "Add that step to the model.")


def layer_of_the_original_alone(gap: Gap) -> Iterator[Finding]:
    """A layer with weights that the model lacks, or runs at another place."""
    for use in gap.passed_over:
        if not use.given or not use.output or not (site := gap.site_of(use.given)):
            continue
        surplus = stated.surplus(gap, family_of(use))
        if surplus < 0 and _closes_with(gap, site, use.output):
            cause = f"Only the original runs {use.name} ({use.settings.get('kind', 'a layer')}) on {site.name}."
            yield Finding(gap.name, cause, "Add that layer to the model.")
        if surplus < 0 and not gap.site_of(use.output):
            yield from _other_step(gap, Operation(f"its layer {use.name}", {}, use.given, use.output), site)
        if surplus == 0 and gap.at and family_of(use) == "norm":
            cause = f"The order of the layers differs: the original runs {use.name} on {site.name}, before {gap.name}."
            yield Finding(gap.name, cause)


def other_indices(gap: Gap) -> Iterator[Finding]:
    """A table holds the right rows, and is asked for others."""
    for paired in gap.recent:
        layer, use = paired.layer, paired.use
        if not (use and use.is_table and use.given and use.output and paired.holds_its_values):
            continue
        if layer.settings.get("kind") == "embedding" and layer.given and layer.output and fits(layer.given, use.given):
            is_same = np.array_equal(layer.given.array.ravel(), use.given.array.ravel())
            if not is_same and _closes_with(gap, Site(layer, "output", layer.output), use.output):
                yield Finding(layer.name, f"{layer.name} is given other indices than its counterpart {use.name}.")


def linear_before_an_operation(gap: Gap) -> Iterator[Finding]:
    """A scale, a shift or an added term that a later step, such as an activation, hides."""
    steps = gap.recording.operations
    start = next((index for index, step in enumerate(steps) if gap.site_of(step.given)), 0)
    unmatched = (step.given for step in steps[start:] if not gap.site_of(step.given))
    for theirs, site in itertools.product(itertools.islice(unmatched, 4), gap.sites[:-5:-1]):
        for layout in aligned(site.value.array, theirs.array):
            relation = relations.linear_relation(site.value.array, layout, gap.terms)
            if relation and gap.closes_with(site.holding(layout)):
                yield Finding(site.layer.name, f"At {site.name}, {relation}.")


def _closes_with(gap: Gap, site: Site, theirs: Activation) -> bool:
    array = theirs.array
    layouts = list(aligned(site.value.array, array)) or [np.moveaxis(array, 1, -1) if array.ndim > 2 else array]
    return any(gap.closes_with(site.holding(layout)) for layout in layouts)


# One call made in another way


def changed_calls(gap: Gap) -> Iterator[Finding]:
    return _confirmed(gap, _switched, _with_inputs_reversed, _merged_otherwise, _left_out)


def reversed_inputs(gap: Gap) -> Iterator[Finding]:
    """A layer is given the right values in another order. A concatenation may be the source of that."""
    if gap.is_reordered:
        yield from _confirmed(gap, _with_inputs_reversed)


def _confirmed(gap: Gap, *kinds: Callable[[LayerTrace, Gap], Iterator[Experiment]]) -> Iterator[Finding]:
    for layer, kind in itertools.product(reversed(gap.window), kinds):
        for change, finding in kind(layer, gap):
            if gap.closes_with({layer.index: change}):
                yield finding


def training_mode(layer: LayerTrace, use: Use, gap: Gap) -> Iterator[Finding]:
    if use.output and layer.call.arguments[1].get("training"):
        change, finding = _in_inference_mode(layer)
        if gap.same(layer.runner.activations_in(change(layer.call))[0], use.output):
            yield finding


def _in_inference_mode(layer: LayerTrace) -> Experiment:
    cause = f"{layer.name} is called with training=True."
    return _with_keyword("training", False), Finding(layer.name, cause, "Pass the model's own `training` on to it.")


def _with_keyword(name: str, value: object) -> Change:
    return lambda call: call.function(*call.arguments[0], **{**call.arguments[1], name: value})


def _switched(layer: LayerTrace, gap: Gap) -> Iterator[Experiment]:
    keywords, parameters = layer.call.arguments[1], inspect.signature(layer.call.function).parameters
    if keywords.get("training") and layer.is_leaf:
        yield _in_inference_mode(layer)
    for switch, what in layer_settings.CALL_SWITCHES.items():
        if switch in parameters:
            is_on = bool(keywords.get(switch))
            cause = f"Only the {'model' if is_on else 'original'} has {what} in {layer.name}."
            yield _with_keyword(switch, not is_on), Finding(layer.name, cause, f"Call it with {switch}={not is_on}.")


def _merged_inputs(layer: LayerTrace) -> Sequence[object]:
    """What a layer such as a sum or a concatenation takes as a list."""
    first = next(iter(layer.call.arguments[0]), None)
    is_merge = layer.is_leaf and layer.given and layer.output and not layer.variables
    return first if is_merge and isinstance(first, (list, tuple)) else ()


def _with_inputs_reversed(layer: LayerTrace, gap: Gap) -> Iterator[Experiment]:
    if len(parts := _merged_inputs(layer)) > 1:
        cause = f"{layer.name} takes its inputs in the reverse order of the original's."
        yield (lambda call: call.with_input(parts[::-1]).proceed()), Finding(layer.name, cause, "Reverse their order.")


def _merged_otherwise(layer: LayerTrace, gap: Gap) -> Iterator[Experiment]:
    if len(parts := _merged_inputs(layer)) == 2 and not gap.is_in_the_original(layer.output):
        for verb, merge in _MERGES.items():
            own = type(layer.call.layer).__name__
            cause = f"The original {verb} the inputs of {layer.name}, and the model's {own} does not."
            yield functools.partial(lambda merge, call: merge(*parts), merge), Finding(layer.name, cause)


def _left_out(layer: LayerTrace, gap: Gap) -> Iterator[Experiment]:
    """The layer's own activation, or the whole of a layer without weights."""
    if not layer.is_leaf or not layer.given or not layer.output or gap.is_in_the_original(layer.output):
        return
    arguments = layer.call.arguments[0]
    if layer.activates and layer.plain:
        mine = relations.activation_between(layer.plain.array, layer.output.array) or "an activation"
        finding = arithmetic.differing_activation(layer, layer.name, mine, NO_ACTIVATION)
        yield (lambda call: layer.before_activation), finding
    elif not layer.variables and arguments and not _merged_inputs(layer):
        mine = relations.activation_between(layer.given.array, layer.output.array)
        if mine != NO_ACTIVATION:
            yield (lambda call: arguments[0]), _early_or_extra(layer, mine or type(layer.call.layer).__name__, gap)


def _early_or_extra(layer: LayerTrace, what: str, gap: Gap) -> Finding:
    """The runs agree here without this layer. Either the original runs such a step later, or it has none."""
    kind, made = layer.settings.get("kind"), gap.at and gap.at.use and gap.at.use.output
    for step in gap.recording.operations:
        if kind and step.settings.get("kind") == kind and made and gap.same(step.given, made):
            cause = f"The model runs {layer.name} before {gap.name}, and the original {step.name} after it."
            return Finding(layer.name, cause)
    cause = f"Only the model runs {layer.name} ({what}) before {gap.name}."
    return Finding(layer.name, cause, "Remove it from there.")


# Two calls at once


def exchanged_layers(gap: Gap) -> Iterator[Finding]:
    """Two layers of one shape take the same input, and each gives what the other should."""
    layers = [each.layer for each in gap.recent]
    sites = [Site(each, "plain" if each.activates else "output", each.plain) for each in layers if each.plain]
    for one, other in itertools.combinations(sites, 2):
        first, second = one.layer, other.layer
        is_alike = first.is_leaf and [v.sizes for v in first.variables] == [v.sizes for v in second.variables]
        if not is_alike or not first.given or not first.given.matches(second.given):
            continue
        if gap.closes_with(one.holding(other.value.array) | other.holding(one.value.array)):
            cause = f"{first.name} and {second.name} have each other's weights, or each other's places."
            yield Finding(first.name, cause, "Exchange the two.")
