"""Finding the counterpart of each layer of a model that is already loaded, and how far the two are apart."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.conventions.layer_settings import PRODUCTS
from sessinit.core.entries import Shape
from sessinit.core.live import Layer, Variable
from sessinit.core.value import Value, known_shape
from sessinit.originals.activations import LOOSE, TIGHT, Activation, layer_error
from sessinit.originals.recording import Recording, Use
from sessinit.originals.trace import LayerTrace, Trace
from sessinit.porting.candidates import CandidateFinder, Visit
from sessinit.porting.claims import MOST_SHARING, Candidate, Claims

_SAMPLE = 4096  # how many of a variable's values are compared
_MOST_SHUFFLED = 24  # candidates that are checked for having its values in another order
_UNRELATED = 0.1  # a larger error is that of another computation


@dataclass(eq=False)
class PairedLayer:
    """The first call of a layer that has variables."""

    layer: LayerTrace
    visit: Visit
    use: Use | None = None
    candidate: Candidate | None = None  # None although it has a use: their shapes do not fit
    holds_its_values: bool = False
    is_shuffled: bool = False  # it holds its counterpart's numbers in another order
    is_spare: bool = False  # it fits no use, and other layers fit all those of its kind
    by_input: Use | None = None  # the first use that fits it and was given its input
    alike: Sequence[Use] = ()  # the uses of its kind, with those first that were given its input
    passed_over: Sequence[Use] = ()  # the unclaimed uses before its own
    input_error: float | None = None
    error: float | None = None

    @property
    def is_known(self) -> bool:
        """Whether it is of a kind that needs all its weights, unlike some layers of the author's own."""
        return self.visit.is_standard or self.layer.settings.get("kind") in ("embedding", "recurrent", "norm")


def pair_layers(trace: Trace, recording: Recording, ignored: Collection[Layer]) -> list[PairedLayer]:
    claims = Claims(recording)
    found: dict[Layer, PairedLayer] = {}
    channels: tuple[int, ...] = ()
    for layer in trace.layers:
        node, shape = layer.call.node, layer.call.input_shape
        if len(shape) > 2:
            channels = shape[-1:]
        if earlier := found.get(node):
            claims.take(list(claims.again(earlier.candidate.claims)) if earlier.candidate else ())
        elif layer.variables and node not in ignored:
            widths = [size for last in list(found.values())[-1:] for size in last.layer.variables[0].sizes[-1:]]
            is_leaf = trace.runner.is_leaf(node)
            visit = Visit(layer.variables, layer.inputs, is_leaf, tuple(dict.fromkeys([*channels, *widths])))
            paired = found[node] = PairedLayer(layer, visit)
            _find_counterpart(paired, claims)
    layers = list(found.values())
    for paired, following in itertools.zip_longest(layers, layers[1:]):
        if not paired.candidate:
            _take_a_leftover(paired, following, claims)
        if paired.use and paired.visit.is_leaf:
            paired.input_error, paired.error = _input_error(paired, paired.use), _output_error(paired)
    return layers


def _take_a_leftover(paired: PairedLayer, following: PairedLayer | None, claims: Claims) -> None:
    """For a layer whose shapes fit no use, the counterpart is a use of its kind that no other layer has claimed."""
    paired.use = next(filter(claims.is_free, paired.alike), next(iter(paired.alike), None))
    # Distant layers can fit the slices of a fused projection by chance.
    is_sliced = any(len(claims.taken(use)) > 1 for use in paired.alike)
    is_next = following is not None and following.use in paired.alike and following.candidate is not None
    paired.is_spare = not any(map(claims.is_free, paired.alike)) and (is_next or not is_sliced)


def family_of(use: Use) -> str:
    return family_by(use.settings.get("kind"), [known_shape(value) for value in use.values.values()])


def family_of_layer(layer: LayerTrace) -> str:
    return family_by(layer.settings.get("kind"), [variable.sizes for variable in layer.variables])


def family_by(kind: object, shapes: list[Shape]) -> str:
    """Embedding, recurrent, norm or product. It is coarser than the kind, so a layer and any counterpart share it."""
    if kind in ("embedding", "recurrent", "norm"):
        return str(kind)
    has_a_matrix = any(sum(size > 1 for size in shape) > 1 for shape in shapes)
    return "product" if has_a_matrix or kind in PRODUCTS else "norm"


def _find_counterpart(paired: PairedLayer, claims: Claims) -> None:
    """Find it by the layer's weights, which works even after a difference. Otherwise by its input, or by order."""
    visit, upcoming = paired.visit, list(itertools.filterfalse(claims.is_repeat, claims.upcoming()))
    present = {variable: paired.layer.runner.target.writer.read(variable) for variable in visit.variables}
    finder = CandidateFinder(visit, claims)
    near = finder.near(TIGHT)
    close = finder.of_near(near)

    def holds(candidate: Candidate) -> bool:
        return all(_is_equal(present[v], value, claims.recording) for v, value in candidate.values.items())

    paired.candidate = next(filter(holds, _all_candidates(visit, claims, close, near.uses)), None)
    paired.holds_its_values = paired.candidate is not None
    paired.by_input = close[0].use if close else None
    if not paired.candidate and paired.is_known:
        _find_for_other_values(paired, present, close, upcoming, claims)
    if paired.candidate:
        paired.use = paired.candidate.use
        claims.take(paired.candidate.claims)
    if counterpart := paired.use or next(iter(paired.alike), None):
        paired.passed_over = [use for use in upcoming if use.time < counterpart.time and not claims.taken(use)]


def _find_for_other_values(
    paired: PairedLayer,
    present: dict[Variable, np.ndarray],
    close: list[Candidate],
    upcoming: list[Use],
    claims: Claims,
) -> None:
    """For a layer whose weights equal no candidate's. `close`: the candidates that were given its input."""

    def has_its_numbers(candidate: Candidate) -> bool:
        largest = candidate.largest
        theirs = claims.recording.compute(candidate.values[largest], present[largest].copy)
        is_in_place = _is_equal(present[largest], candidate.values[largest], claims.recording)
        return not is_in_place and Activation(present[largest]).distance(Activation(theirs)) < TIGHT

    family = family_of_layer(paired.layer)
    beside = claims.in_order(use for _, use in claims.by_distance(paired.visit.given, LOOSE))
    paired.alike = [use for use in beside if family_of(use) == family]
    paired.alike = paired.alike or [use for use in upcoming if family_of(use) == family][:MOST_SHARING]
    shuffled = next(filter(has_its_numbers, close[:_MOST_SHUFFLED]), None)
    paired.candidate, paired.is_shuffled = shuffled or next((c for c in close if c.is_whole), None), bool(shuffled)
    if not paired.candidate:
        by_order = CandidateFinder(paired.visit, claims).of(paired.alike[:1])
        paired.candidate = next((c for c in by_order if c.is_whole or not close), None)


def _all_candidates(visit: Visit, claims: Claims, close: list[Candidate], near: Sequence[Use]) -> Iterator[Candidate]:
    yield from close
    yield from CandidateFinder(visit, claims).of_upcoming()
    yield from CandidateFinder(visit, claims).blind(near)
    # A layer of the author's own may have variables that this run never reads, such as output embeddings.
    if not visit.is_standard and len(visit.variables) > 1 and not visit.is_recurrent:
        for variable in visit.variables:
            yield from CandidateFinder(Visit([variable], visit.inputs, False), claims).blind(near)


def _is_equal(present: np.ndarray, value: Value, recording: Recording) -> bool:
    theirs = recording.compute(value, present.copy)
    places = np.unravel_index(
        np.linspace(0, present.size - 1, min(present.size, _SAMPLE), dtype=int), present.shape or (1,)
    )
    ours, theirs = (np.atleast_1d(array)[places].astype(np.float64) for array in (present, theirs))
    precision = 1e-6 if present.itemsize >= 4 else 1e-2
    return bool(np.allclose(ours, theirs, precision, precision * np.abs(theirs).mean()))


def _input_error(paired: PairedLayer, use: Use) -> float | None:
    given = paired.layer.given
    is_comparable = not use.is_bare or use.settings.get("kind") in ("recurrent", "linear")
    # Only the first layer of a recurrent stack is given what its module is given.
    is_inner = use.settings.get("is_inner") and not paired.by_input
    if not given or not given.is_float or not is_comparable or is_inner:
        return None
    return min((layer_error(given, theirs) for theirs in use.inputs if theirs.is_float), default=None)


def _output_error(paired: PairedLayer) -> float | None:
    layer, expected = paired.layer, paired.candidate and paired.candidate.expected_output()
    if not expected or not layer.plain:
        return None
    error = layer_error(layer.plain, expected)
    # A table or a layer of the author's own may do less than its counterpart. The next layer's input will tell.
    is_free = not paired.visit.is_standard and "epsilon" not in layer.settings
    return None if is_free and paired.holds_its_values and error > _UNRELATED else error
