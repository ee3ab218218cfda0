"""Comparing a model with its original, layer by layer."""

import math

from sessinit.porting import causes, layer_trace, proof
from sessinit.porting.activations import Activation
from sessinit.porting.layer_trace import Station
from sessinit.porting.recording import Recording
from sessinit.porting.running import Runner
from sessinit.report.comparison import Comparison, LayerError

_NOISE = 2e-5  # no error below this is taken for a difference
_JUMP = 10


def compared(runner: Runner, recording: Recording, tolerance: float, error: float | None = None) -> Comparison:
    """`error`: the verdict, where the proof does not end at the outputs."""
    stations, outputs = layer_trace.follow(runner, recording)
    couples = proof.couples(outputs, recording)
    if error is None:
        error = max((couple.error for couple in couples), default=math.inf)
    rows = tuple(LayerError(s.name, s.use.name if s.use else None, s.error) for s in stations if s.variables)
    if error <= tolerance:
        return Comparison(error, tolerance, None, "The outputs agree.", rows)
    first, cause = _first_difference(stations, recording, tolerance) or _at_the_end(stations, outputs, recording)
    return Comparison(error, tolerance, first, cause, rows)


def _first_difference(stations: list[Station], recording: Recording, tolerance: float) -> causes.Finding | None:
    """Rounding errors grow slowly from layer to layer, so a difference shows as a jump."""
    level = 0.0
    for index, station in enumerate(stations):
        limit = max(_NOISE, min(_JUMP * level, max(3 * level, 100 * tolerance)))
        use = station.use
        if use and (station.input_error or 0) > limit:
            return causes.before(stations[:index], station.name, station.given, use.inputs, recording)
        if (station.error or 0) > max(limit, 3 * (station.input_error or 0)):
            return causes.within(station, _example(stations, index))
        if station.variables and not station.holds_its_values:
            return _unloaded(stations, index, recording)
        level = max(level, station.input_error or 0, station.error or 0)
    return None


def _example(stations: list[Station], index: int) -> Activation | None:
    return None if any(earlier.variables for earlier in stations[:index]) else stations[0].given


def _unloaded(stations: list[Station], index: int, recording: Recording) -> causes.Finding:
    station = stations[index]
    given = station.given
    if station.use or given is None or not given.is_float or recording.input_distances([given]).min(initial=1) < 1e-3:
        return causes.within(station, _example(stations, index))
    # A port stops filling where the runs part, so here the cause lies before the layer.
    taken = {earlier.use for earlier in stations[:index]}
    waiting = [a for use in recording.uses if use not in taken for a in use.inputs if a.array.size == given.array.size]
    return causes.before(stations[:index], station.name, given, waiting[:8], recording)


def _at_the_end(stations: list[Station], outputs: list[Activation], recording: Recording) -> causes.Finding:
    couples = proof.couples(outputs, recording)
    if not couples:
        ours, theirs = ([output.array.shape for output in side] for side in (outputs, recording.outputs))
        last = stations[-1].name if stations else "the output"
        return causes.Finding(last, f"No output can be compared: the model gives {ours}, and the original {theirs}.")
    _, mine, its = max(couples, key=lambda couple: couple.error)
    finding = causes.before(stations, "the output", mine, [its], recording)
    return finding._replace(first=stations[-1].name) if finding.first == "the output" and stations else finding
