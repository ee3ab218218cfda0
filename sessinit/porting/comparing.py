"""Comparing a model with its original, layer by layer, to find the first place where they part."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence

from sessinit.core.errors import some
from sessinit.core.live import Layer
from sessinit.loading import signals
from sessinit.originals.activations import LOOSE, MARGIN, Activation, fits, layer_error, output_error
from sessinit.originals.model_inputs import runner_for
from sessinit.originals.original import Original
from sessinit.originals.recording import Recording
from sessinit.originals.trace import Trace
from sessinit.porting import causes, folding
from sessinit.porting.causes.gap import Finding, Gap, before_its_zeros
from sessinit.porting.counterparts import PairedLayer, pair_layers
from sessinit.porting.outputs import Check, OutputMatcher, largest_error
from sessinit.report.comparison import Comparison, LayerError, OutputError

_NOISE = 2e-5  # no error below this is taken for a difference
_JUMP = 10  # an error of so many times the level before it is a difference
_LOOK_AHEAD = 8  # calls, in which the model may finish what one layer of the original does


def compare(
    original: object,
    model: object,
    inputs: object,
    model_inputs: object,
    outputs: Sequence[str] | None,
    tolerance: float,
) -> Comparison:
    with signals.postponed(), contextlib.ExitStack() as cleanup:
        opened = Original(original, inputs, outputs, cleanup)
        recording = opened.record({})
        runner = runner_for(model, recording, opened.example, model_inputs)
        folding.match_norms(recording, runner, is_loaded=True)
        trace, matcher = Trace(runner), OutputMatcher(runner, recording, outputs)
        checks = matcher.check(trace.outputs)
        return Diagnosis(trace, recording, checks, tolerance).comparison(largest_error(checks), matcher.records(checks))


def own_difference(trace: Trace, recording: Recording, node: Layer, ignored: Collection[Layer]) -> Finding | None:
    """A checked cause by which this one layer differs from its counterpart. It needs no output to compare."""
    for paired in pair_layers(trace, recording, ignored):
        if paired.layer.call.node is node and paired.use and paired.layer.given and paired.holds_its_values:
            found = causes.within(Gap(trace, recording, [], paired.layer.given, paired.use.inputs, _NOISE, paired))
            return found if found.is_checked else None
    return None


def _rounded_up(number: float) -> float:
    unit = 10.0 ** math.floor(math.log10(number))
    return math.ceil(number / unit) * unit


class Diagnosis:
    """Where one run of the model parts from one of the original, and why."""

    def __init__(
        self, trace: Trace, recording: Recording, checks: list[Check], tolerance: float, ignored: Collection[Layer] = ()
    ) -> None:
        self._trace, self._recording, self._checks, self._tolerance = trace, recording, checks, tolerance
        self._layers = pair_layers(trace, recording, ignored)

    def comparison(self, error: float, records: tuple[OutputError, ...]) -> Comparison:
        layers, rounded = self._layers, self._recording.rounded
        rows = tuple(LayerError(each.layer.name, each.use.name if each.use else None, each.error) for each in layers)
        if error <= self._tolerance:
            return Comparison(error, self._tolerance, None, "The outputs agree.", rows, records)
        first, cause, remedy, is_checked = self._finding()
        if error < LOOSE and rounded and not is_checked:
            cause += f" The original holds the constants {some(rounded, 3)} rounded to 16 bits."
            remedy = "Make the original in float32, without casting it."
        if error < LOOSE and all(paired.holds_its_values for paired in layers if paired.is_known):
            remedy += f" If so small a difference does not matter to you, pass tolerance={_rounded_up(1.2 * error):g}."
        return Comparison(error, self._tolerance, first, cause, rows, records, remedy)

    def _large_difference(self) -> Finding | None:
        """The first that the tolerance does not allow: in a layer, or else in an output."""
        if found := self._first_difference(max(_NOISE, MARGIN * self._tolerance)):
            return found
        worst = max(self._checks, key=lambda check: check.error or 0)
        return self._at_the_outputs(worst) if (worst.error or 0) > self._tolerance else None

    def _finding(self) -> Finding:
        last = self._trace.layers[-1].name or "the output"
        if self._recording.hidden_in:
            cause = f"The original's layers are hidden in {self._recording.hidden_in}, so no cause can be found."
            return Finding(last, cause, "Use the original's own class, or load by names with SmartInit.")
        if unmatched := [check for check in self._checks if check.error is None and not check.is_excused]:
            return self._for_unmatched(unmatched, last)
        found = Finding(last, "None of the model's layers could be paired.", "Check the two models.")
        for each in filter(None, self._findings()):
            found = each
            if found.is_checked:
                break
        return found._replace(first=last) if found.first == "the output" else found

    def _findings(self) -> Iterator[Finding | None]:
        """The first that is checked counts, or else the last. So a difference within the tolerance is blamed last."""
        large = self._large_difference()
        yield large
        yield self._narrow_dtype()
        if not large or largest_error(self._checks) < LOOSE:
            yield self._first_difference(_NOISE)

    def _for_unmatched(self, unmatched: list[Check], last: str) -> Finding:
        """Some of the model's outputs have no counterpart. A layer before them may be to blame."""
        cause = " ".join(check.sentence() for check in unmatched[:3])
        if found := self._first_difference(max(_NOISE, MARGIN * self._tolerance)):
            return found._replace(cause=f"{found.cause} {cause}")
        found = self._at_the_outputs(unmatched[0]) if len(self._recording.outputs.tensors) == 1 else None
        remedy = "Give it the original's form, or say with outputs= which of the original's values it must equal."
        return Finding(last, f"{found.cause} {cause}" if found and found.is_checked else cause, remedy)

    def _narrow_dtype(self) -> Finding | None:
        dtype = self._trace.runner.narrow_dtype
        if not dtype or not self._layers or largest_error(self._checks) > MARGIN * LOOSE:
            return None
        cause = f"The model computes in {dtype}, and the original was run in float32."
        return Finding(self._layers[0].layer.name, cause, "Port into a float32 model, and load yours from that one.")

    def _first_difference(self, floor: float) -> Finding | None:
        """Rounding errors grow slowly from layer to layer, so a difference shows as a jump."""
        level = 0.0
        for index, paired in enumerate(self._layers):
            limit = max(floor, min(_JUMP * level, max(MARGIN * level, 100 * self._tolerance)))
            given, input_error, error = paired.layer.given, paired.input_error or 0, paired.error or 0
            is_unloaded = paired.is_known and not paired.holds_its_values
            if not is_unloaded and input_error <= limit and error <= max(limit, MARGIN * input_error):
                level = max(level, input_error, error)
            elif given and (is_unloaded or not self._only_looks_different(paired, limit)):
                gap = self._gap_at(index, given, max(_NOISE, _JUMP * level))
                is_unseen = is_unloaded and paired.candidate is not None and not gap.theirs
                return causes.before(gap) if input_error > limit or is_unseen else causes.within(gap)
        return None

    def _gap_at(self, index: int, given: Activation, limit: float) -> Gap:
        """Where one side's layer pads its input itself, the other's value is taken before its step of padding."""
        paired = self._layers[index]
        theirs = paired.use.inputs if paired.use else []
        padding = self._trace.padding_before(paired.layer)
        if padding and padding.given and any(fits(padding.given, each) for each in theirs):
            given = padding.given
        elif not any(fits(given, each) for each in theirs):
            theirs = [before_its_zeros(each, self._recording) or each for each in theirs]
        return Gap(self._trace, self._recording, self._layers[:index], given, theirs, limit, paired)

    def _only_looks_different(self, paired: PairedLayer, limit: float) -> bool:
        """Whether both run the same steps and only group them into other layers, as a norm with an activation does."""
        layer, expected = paired.layer, paired.candidate and paired.candidate.expected_output()
        if not expected or not layer.plain:
            return False
        later = self._trace.layers[layer.index : layer.index + _LOOK_AHEAD]
        ours = [*(v for each in later for v in (each.given, each.output)), *self._trace.outputs.tensors.values()]
        within = [operation.given for operation in self._recording.operations if operation.output is expected]

        def is_among(value: Activation, others: Sequence[Activation | None]) -> bool:
            alike = (other for other in others if other and other.array.size == value.array.size)
            return any(layer_error(other, value) <= limit for other in alike)

        return is_among(expected, ours) or is_among(layer.plain, within)

    def _at_the_outputs(self, check: Check) -> Finding | None:
        if check.ours is None:
            return None
        theirs = [check.theirs] if check.theirs else list(self._recording.outputs.tensors.values())
        level = max((each.error for each in self._layers if each.error is not None and each.error < LOOSE), default=0)
        limit = max(_NOISE, MARGIN * level)
        found = causes.before(Gap(self._trace, self._recording, self._layers, check.ours, theirs, limit, key=check.key))
        for name, value in {**self._recording.outputs.tensors, **self._recording.inner}.items():
            if check.theirs and not found.is_checked and (output_error(check.ours.array, value.array) or 1) < limit:
                cause = (
                    f"The model's output '{check.name}' is the original's '{name}', and not its '{check.counterpart}'."
                )
                return Finding(found.first, cause, "If that is meant, say so with outputs=.")
        if len(self._checks) > 1:
            return found._replace(cause=f"The output '{check.name}' differs. {found.cause}")
        return found
