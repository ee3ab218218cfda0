"""Following a model that is already loaded through one run, beside the recording of its original."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from sessinit.core.live import Layer, Variable
from sessinit.core.value import Value
from sessinit.porting.activations import TIGHT, Activation, layer_error
from sessinit.porting.candidates import Candidate
from sessinit.porting.offers import Offers, Visit, expected_output
from sessinit.porting.pool import Pool
from sessinit.porting.recording import Recording, Settings, Use
from sessinit.porting.running import Runner, activations_in, settings_of
from sessinit.targets.layer_calls import LayerCall

_SAMPLE = 4096


@dataclass
class Station:
    """One call of one layer that has no layers in it, or has variables of its own."""

    name: str
    layer: Layer
    settings: Settings
    given: Activation | None
    variables: list[Variable] = field(default_factory=list)
    plain: Activation | None = None  # its output before its own activation
    output: Activation | None = None
    counterpart: Candidate | None = None
    holds_its_values: bool = False
    is_shuffled: bool = False  # it holds its counterpart's numbers in another order
    input_error: float | None = None
    error: float | None = None

    @property
    def use(self) -> Use | None:
        return self.counterpart.claims[0].use if self.counterpart else None


def follow(runner: Runner, recording: Recording) -> tuple[list[Station], list[Activation]]:
    """The stations in order, and the model's outputs."""
    pool = Pool(recording)
    stations: list[Station] = []
    first_calls: dict[Layer, Station] = {}

    def handle(call: LayerCall) -> object:
        node, variables = call.node, runner.variables_of(call.node)
        is_leaf = runner.is_leaf(node)
        if not variables and (node.layers or not is_leaf):
            return call.proceed()
        given = activations_in(call.arguments)
        station = Station(runner.name_of(node), node, settings_of(call.layer), given[0] if given else None, variables)
        stations.append(station)
        if earlier := first_calls.get(node):
            pool.take(list(pool.again(earlier.counterpart.claims)) if earlier.counterpart else ())
            station.holds_its_values = True  # or its first call has shown that it does not
        elif variables:
            first_calls[node] = station
            _find_counterpart(station, Visit(variables, given, is_leaf, _channels(stations)), pool, runner)
        plain, result = call.before_activation()
        station.plain = next(iter(activations_in(plain)), None)
        station.output = station.plain if plain is result else next(iter(activations_in(result)), None)
        _measure(station, is_leaf)
        return result

    with runner.watched(handle):
        return stations, runner.run()


def _channels(stations: list[Station]) -> tuple[int, ...]:
    images = [s.given.array.shape[-1] for s in stations[-4:] if s.given and s.given.array.ndim > 2]
    widths = [s.variables[0].sizes[-1] for s in stations[-6:-1] if s.variables and s.variables[0].sizes]
    return tuple(dict.fromkeys([*images[-1:], *widths[-1:]]))


def _find_counterpart(station: Station, visit: Visit, pool: Pool, runner: Runner) -> None:
    """By its values, which still tell after the two runs have parted. Otherwise by its input."""
    present = {variable: runner.target.writer.read(variable) for variable in visit.variables}
    offers = Offers(visit, pool)
    near = offers.near(TIGHT)
    close = offers.of_near(near)

    def holds(candidate: Candidate) -> bool:
        return all(_is_equal(present[v], value, pool.recording) for v, value in candidate.values.items())

    station.counterpart = next(filter(holds, _everything(visit, pool, close, near.uses)), None)
    station.holds_its_values = station.counterpart is not None
    if not station.counterpart and close:
        largest = max(visit.variables, key=lambda variable: present[variable].size)
        numbers = Activation(present[largest])

        def has_its_numbers(candidate: Candidate) -> bool:
            return numbers.distance(Activation(pool.recording.compute(candidate.values[largest]))) < TIGHT

        shuffled = next(filter(has_its_numbers, close[:24]), None)
        station.counterpart, station.is_shuffled = shuffled or close[0], shuffled is not None
    if station.counterpart:
        pool.take(station.counterpart.claims)


def _everything(visit: Visit, pool: Pool, close: list[Candidate], near: Sequence[Use]) -> Iterator[Candidate]:
    yield from close
    yield from Offers(visit, pool).of_upcoming()
    yield from Offers(visit, pool).blind(near)
    # A layer of somebody's own may have variables that this run never reads, such as output embeddings.
    if not visit.is_standard and len(visit.variables) > 1 and "recurrent_kernel" not in visit.leaves:
        for variable in visit.variables:
            yield from Offers(Visit([variable], visit.inputs, False), pool).blind(near)


def _is_equal(present: np.ndarray, value: Value, recording: Recording) -> bool:
    theirs = recording.compute(value)
    places = np.unravel_index(
        np.linspace(0, present.size - 1, min(present.size, _SAMPLE), dtype=int), present.shape or (1,)
    )
    ours, theirs = (np.atleast_1d(array)[places].astype(np.float64) for array in (present, theirs))
    precision = 1e-6 if present.itemsize >= 4 else 1e-2
    return bool(np.allclose(ours, theirs, precision, precision * np.abs(theirs).mean()))


def _measure(station: Station, is_leaf: bool) -> None:
    use = station.use
    if use is None or station.counterpart is None or not is_leaf:
        return
    inputs = [given for given in use.inputs if given.is_float]
    tells = not use.is_bare or "weight_hh" in use.values or len(inputs) > 1
    if station.given and station.given.is_float and inputs and tells:
        station.input_error = min(layer_error(station.given, given) for given in inputs)
    expected = expected_output(station.counterpart)
    if expected and station.plain:
        station.error = layer_error(station.plain, expected)
        is_standard = Visit(station.variables, [], True).is_standard
        # A table or a layer of somebody's own may do less than its counterpart. The next layer's input will tell.
        if not is_standard and station.holds_its_values and station.error > 0.1 and "epsilon" not in station.settings:
            station.error = None
