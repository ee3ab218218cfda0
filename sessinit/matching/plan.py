"""What matching produces."""

from dataclasses import dataclass, field

from sessinit.core import roles
from sessinit.core.live import Live, Model, Restorer, Variable
from sessinit.core.stored import Entry, Listing
from sessinit.core.value import Value
from sessinit.matching.options import Options
from sessinit.matching.patterns import Patterns
from sessinit.transforms import torch_values
from sessinit.transforms.torch_layout import Recipe


class Context:
    """The inputs of one match."""

    def __init__(self, listing: Listing, model: Model, options: Options, partial: bool = False) -> None:
        self.listing, self.model, self.options = listing, model, options
        self.partial = partial  # the model is still being built
        self.ignore = Patterns(options.ignore)
        self.torch = listing.from_torch if options.layout is None else options.layout != torch_values.AS_STORED

    def value_of(self, entry: Entry) -> Value:
        if self.options.ema and entry.name in self.listing.averages:
            value = Value.of(self.listing.entries[self.listing.averages[entry.name]])
            value.steps = ("moving average",)
            return value
        return Value.of(entry)

    def stored_names(self, name: str) -> list[str]:
        entry = self.listing.entries[name]
        key = roles.bare(name)
        names = [entry.label, key, key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")]
        return [*names, entry.variable_name] if entry.variable_name else names

    def ignores_entry(self, name: str) -> bool:
        return bool(self.ignore and self.ignore.matching(self.stored_names(name)))

    def ignores_variable(self, variable: Variable) -> bool:
        return bool(self.ignore and self.ignore.matching(variable.aliases()))


@dataclass(slots=True)
class Pair:
    variable: Variable
    values: tuple[Value, ...]
    names: tuple[str, ...] = ()  # what the values were called when they matched
    recipe: Recipe | None = None


@dataclass
class Handover:
    """Stored values for an object that loads them itself."""

    restorer: Restorer
    entries: dict[str, str]
    variables: list[Variable]
    spare: list[Variable] = field(default_factory=list)


@dataclass
class Doubt:
    """Variables that could be filled in more than one way."""

    message: str
    variables: list[Variable]
    entries: list[str]
    skippable: bool = True  # by ignore_mismatch


@dataclass
class Pairing:
    """One way of bringing a source and a model together."""

    scheme: str
    pairs: list[Pair] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    causes: dict[Variable, str] = field(default_factory=dict)  # why a variable found nothing
    waiting: dict[Live, list[str]] = field(default_factory=dict)  # entries for slots that an optimizer has yet to make
    names: dict[str, list[str]] = field(default_factory=dict)  # each entry's names on the way, the final one last

    def weights(self) -> set[Variable]:
        found = [pair.variable for pair in self.pairs] + [v for handover in self.handovers for v in handover.variables]
        return {variable for variable in found if variable.role == roles.WEIGHT}


@dataclass(slots=True)
class Assignment:
    variable: Variable
    value: Value
    twins: tuple[Value, ...] = ()  # other entries for the same variable, which must be equal
    steps: tuple[str, ...] = ()  # the final reshape and cast
    warning: str = ""
    transformed: bool = False


@dataclass
class Plan:
    listing: Listing
    options: Options
    pairing: Pairing
    assignments: list[Assignment] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    left_alone: dict[Variable, str] = field(default_factory=dict)  # on purpose
    misfits: dict[Variable, str] = field(default_factory=dict)  # skipped under ignore_mismatch
    refused: set[Variable] = field(default_factory=set)  # named in a fault
    wrong_shapes: dict[Variable, tuple[int, ...]] = field(default_factory=dict)
    ignored_entries: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    waiting: dict[Live, list[str]] = field(default_factory=dict)
    idle_patterns: set[tuple[str, str]] = field(default_factory=set)  # (option, pattern)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def fault(self, variable: Variable, cause: str) -> None:
        self.refused.add(variable)
        self.faults.append(f"{variable.name}: {cause}")

    def misfit(self, variable: Variable, cause: str) -> None:
        if self.options.ignore_mismatch:
            self.misfits[variable] = cause
        else:
            self.fault(
                variable,
                f"{cause}. Use ignore= or ignore_mismatch=True to skip it, or transform= to convert it.",
            )
