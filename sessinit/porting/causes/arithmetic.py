"""Causes that the recorded values show: ours and the original's follow from the same ones in different ways."""

import itertools
from collections.abc import Iterator

import numpy as np

from sessinit.originals.activations import Activation, aligned, fits
from sessinit.originals.recording import Use
from sessinit.originals.trace import LayerTrace
from sessinit.porting.causes import relations
from sessinit.porting.causes.gap import MEND, Finding, Gap
from sessinit.porting.causes.relations import NO_ACTIVATION
from sessinit.porting.counterparts import family_of


def differing_activation(source: LayerTrace, first: str, mine: str, its: str, side: str = "after") -> Finding:
    if mine == NO_ACTIVATION:
        return Finding(first, f"An activation is missing {side} {source.name}: the original applies {its}.", "Add it.")
    cause = f"The activation {side} {source.name} differs: the model applies {mine}, and the original {its}."
    is_own = source.activates and first == source.name and side == "after"
    return Finding(first, cause, "Set the layer's attribute `activation` to the original's." if is_own else MEND)


def activation(gap: Gap) -> Iterator[Finding]:
    """Both values are functions of a recent layer's output, perhaps times another's."""
    sources = [each.layer for each in reversed(gap.earlier[-3:])]
    ours = gap.ours.array
    plains = [(layer, layer.plain.array) for layer in sources if layer.plain and layer.plain.array.shape == ours.shape]
    for (source, x), theirs in itertools.product(plains, gap.layouts):
        for gate in (None, *(other for layer, other in plains if layer is not source)):
            mine = relations.activation_between(x, ours, gate)
            its = mine and relations.activation_between(x, theirs, gate)
            if its and its != mine:
                applying = (each for each in gap.window if each.index >= source.index and _applies(each, mine))
                first = gap.name if mine == NO_ACTIVATION else next(applying, source).name
                yield differing_activation(source, first, mine, its)


def _applies(layer: LayerTrace, function: str) -> bool:
    given = layer.plain if layer.activates else layer.given
    if not layer.is_leaf or not given or not layer.output:
        return False
    return relations.activation_between(given.array, layer.output.array) == function


def activation_at_another_place(gap: Gap) -> Iterator[Finding]:
    """One side applies an activation before a norm, and the other the same one after it."""
    if not gap.at or not gap.at.use or family_of(gap.at.use) != "norm" or not gap.theirs:
        return
    layer, ours, its_next = gap.at.layer, gap.ours.array, _applied_to(gap.at.use.output, gap)
    for theirs in aligned(ours, gap.theirs[0].array):
        mine, its = relations.activation_between(theirs, ours), relations.activation_between(ours, theirs)
        if mine and mine in its_next:
            cause = f"The order differs: the model applies {mine} before {layer.name}, and the original after it."
            yield Finding(layer.name, cause, "Exchange the two.")
        if its and any(_applies(each, its) for each in gap.trace.layers[layer.end : layer.end + 1]):
            cause = f"The order differs: the model applies {its} after {layer.name}, and the original before it."
            yield Finding(layer.name, cause, "Exchange the two.")


def _applied_to(value: Activation | None, gap: Gap) -> set[str]:
    """The activations that the original applies to one of its values."""
    steps = (step for step in gap.recording.operations if value and gap.same(step.given, value))
    return {relations.activation_between(step.given.array, step.output.array) for step in steps}


def activation_before_a_sum(gap: Gap) -> Iterator[Finding]:
    """The model has f(a) + b, and the original f(a + b)."""
    values = [site for site in gap.sites[-8:] if site.value.array.shape == gap.ours.array.shape]
    for (branch, other), theirs in itertools.product(itertools.permutations(values[-5:], 2), gap.layouts):
        a, b = branch.value.array, other.value.array
        its = relations.activation_between(a + b, theirs)
        if its not in ("", NO_ACTIVATION) and relations.activation_between(a, gap.ours.array - b) == its:
            cause = f"The order differs: the model applies {its} before it adds {other.name}, and the original after."
            yield Finding(branch.layer.name, cause, "Apply the activation to the sum.")


def activation_of_a_branch(gap: Gap) -> Iterator[Finding]:
    """The model has f(a) + b, and the original g(a) + b."""
    ours = gap.ours.array
    sources = [(each.layer, each.layer.plain.array) for each in gap.earlier[-1:] if each.layer.plain]
    skips = [term for term in gap.terms.values() if term.shape == ours.shape]
    for (source, x), skip, theirs in itertools.product(sources, skips, gap.layouts):
        mine = relations.activation_between(x, ours - skip)
        if (its := mine and relations.activation_between(x, theirs - skip)) and its != mine:
            yield differing_activation(source, source.name, mine, its)


def merge(gap: Gap) -> Iterator[Finding]:
    """Both values merge the same two in different ways. Operators are no layers, so no call can be changed."""
    ours = gap.ours.array
    values = {site.name: site.value.array for site in gap.sites if _spreads_over(site.value.array, ours)}
    for operation in gap.recording.operations:
        if fits(gap.ours, operation.output) and (site := gap.site_of(operation.given)):
            values |= {f"the {operation.name} of {site.name}": a for a in aligned(ours, operation.output.array)}
    for (first, a), (second, b) in itertools.combinations(list(values.items())[-8:], 2):
        if ours.shape in (a.shape, b.shape) and (mine := relations.merge_between(a, b, ours)):
            for its in {relations.merge_between(a, b, theirs) for theirs in gap.layouts} - {"", mine}:
                yield Finding(
                    gap.name, f"The model takes the {mine} of {first} and {second}, and the original their {its}."
                )


def _spreads_over(part: np.ndarray, whole: np.ndarray) -> bool:
    return part.ndim == whole.ndim and relations.broadcasts(part, whole)


def border(gap: Gap) -> Iterator[Finding]:
    """Both values are the same one with a border, and the borders differ."""
    for step in gap.recording.operations:
        if step.settings.get("kind") == "padding" and step.output in gap.theirs:
            theirs, ours = step.output.array, gap.ours.array
            pads = relations.padding_between(step.given.array, theirs)
            inside = tuple(
                slice(before, size - after) for (before, after), size in zip(pads, theirs.shape, strict=False)
            )
            mine = [each for each in (ours, np.moveaxis(ours, -1, 1)) if each.shape == theirs.shape]
            if pads and any(gap.same(Activation(each[inside]), step.given) for each in mine):
                cause = f"The padding before {gap.name} has other values than the original's"
                yield Finding(gap.name, f"{cause}, whose mode is {step.settings['padding_mode']}.")


def last_step(gap: Gap) -> Iterator[Finding]:
    """One side's value is a known function of the other's."""
    ours = gap.ours.array
    for theirs in gap.layouts:
        for side, x, y, remedy in (("original", ours, theirs, "Add it."), ("model", theirs, ours, "Remove it.")):
            function = relations.activation_between(x, y)
            if function not in ("", NO_ACTIVATION) and len(np.unique(y)) > 3:  # many functions fit a few values
                yield Finding(gap.name, f"Only the {side} applies {function} just before {gap.name}.", remedy)


def other_result(gap: Gap) -> Iterator[Finding]:
    """A layer gives several results, such as an LSTM's states, and the two sides go on with different ones."""
    for layer in gap.window:
        results = gap.trace.runner.activations_in(layer.result)
        mine = [index for index, result in enumerate(results) if gap.same(result, gap.ours)]
        its = [index for index, result in enumerate(results) if gap.is_closed_by(result)]
        if mine and its:
            cause = f"At {gap.name} the model has result {mine[0]} of {layer.name}, and the original result {its[0]}."
            yield Finding(layer.name, cause)


def pooling(gap: Gap) -> Iterator[Finding]:
    """Both values sum up the positions of a recent one, in different ways."""
    for site, theirs in itertools.product(gap.sites[:-5:-1], gap.theirs):
        mine, its = (relations.pooling_between(site.value.array, value.array) for value in (gap.ours, theirs))
        if mine and its and mine != its:
            cause = f"The pooling differs: the model takes the {mine} of {site.name}, and the original its {its}."
            yield Finding(gap.name, cause)


def order(gap: Gap) -> Iterator[Finding]:
    if not gap.is_reordered:
        return
    ours = gap.ours.array
    how = next(filter(None, (relations.reordering(ours, layout) for layout in gap.layouts)), "")
    holds = f"{gap.name} {'is given' if gap.at else 'has'} the original's values in another order"
    if how:
        holds += f": {how}"
    if "interleaved" in how and ours.ndim == 2 and any(len(layer.call.input_shape) > 2 for layer in gap.window):
        remedy = "Reorder its kernel with transforms.flatten_to_channels_last(), or load it with PortFrom."
        yield Finding(gap.name, f"The flatten order differs. {holds}.", remedy)
    if not gap.earlier:
        yield Finding(gap.name, f"The input layout differs. {holds}.", "Pass the model's own form as model_inputs=.")
    yield Finding(gap.name, f"{holds}.")


def transposed_input(layer: LayerTrace, use: Use, gap: Gap) -> Iterator[Finding]:
    """Both layers work on the last axis, so here the channels-last form of the original's input is another input."""
    ours = gap.ours.array
    if layer.settings.get("kind") == use.settings.get("kind") == "linear" and ours.ndim > 2:
        for theirs in gap.theirs:
            if theirs.array.shape != ours.shape or np.allclose(ours, theirs.array, 0.01, 0.01 * theirs.typical_size):
                continue
            if how := relations.reordering(ours, theirs.array):
                yield Finding(layer.name, f"{layer.name} is given the original's values in another order: {how}.")


def other_value(gap: Gap) -> Iterator[Finding]:
    """The layer is connected to another value than its counterpart is, or holds another layer's weights."""
    paired = gap.at
    if paired and paired.use and paired.by_input and paired.by_input is not paired.use and paired.holds_its_values:
        cause = f"{gap.name} holds the weights of {paired.use.name}, but is given the input of {paired.by_input.name}."
        yield Finding(gap.name, cause, "Check the order of the layers, or load the model with PortFrom.")
    # With several inputs, as a cross-attention has, nothing says which of them the layer should be given.
    alike = [theirs for theirs in gap.theirs if theirs.array.shape[-1:] == gap.theirs[0].array.shape[-1:]]
    if alike and all(gap.same(alike[0], theirs) for theirs in alike) and (right := gap.site_of(alike[0])):
        mine = gap.site_of(gap.ours)
        given = mine.name if mine and not (paired and mine.layer is paired.layer) else ""
        if not given:  # an operator made it, so a scale or an added term would say more
            yield from linear(gap)
        cause = f"At {gap.name} the model has {given or 'another value'}, where the original has {right.name}."
        yield Finding(gap.name, cause)


def linear(gap: Gap) -> Iterator[Finding]:
    """A scale, a shift or an added term."""
    for layout in gap.layouts:
        if relation := relations.linear_relation(gap.ours.array, layout, gap.terms):
            yield Finding(gap.name, f"Before {gap.name}, {relation}.")
