"""A source's entries under the names that the renaming options give them."""

import argparse

from sessinit.conventions import state_names
from sessinit.conventions.stored_names import stored_names, wrappers
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.matching import renaming
from sessinit.matching.options import Options, make_options
from sessinit.matching.patterns import ScopePatterns
from sessinit.report.outcome import Problem
from sessinit.sources.source import Source


class Ignored:
    """The patterns of --ignore, and which of them have left something out."""

    def __init__(self, patterns: list[str]) -> None:
        self._patterns = ScopePatterns(make_options({"ignore": patterns}).ignore)
        self._idle = dict.fromkeys(
            pattern for pattern in self._patterns.all if not state_names.names_training_state(pattern)
        )

    def leave_out(self, names: list[str]) -> bool:
        hits = self._patterns.matching(names)
        for pattern in hits:
            self._idle.pop(pattern, None)
        return bool(hits)

    def require_all_hit(self) -> None:
        if self._idle:
            raise SessInitError(
                f"--ignore {some(map(repr, self._idle))} hits nothing. Mend or remove it; `ls` shows the names."
            )


def _is_wanted(entry: Entry, arguments: argparse.Namespace) -> bool:
    # A graph or an iterator means nothing outside the checkpoint that it describes.
    if entry.role == roles.METADATA or entry.dtype == "variant" or (entry.role == roles.AVERAGE and arguments.ema):
        return False
    return entry.role == roles.WEIGHT or not arguments.weights_only


def select(source: Source, arguments: argparse.Namespace, rename: bool, ignore: Ignored) -> dict[str, Entry]:
    """`rename`: whether --rename and --prefix apply to this source."""
    options = make_options({"prefix": arguments.prefix, "rename": dict(arguments.rename)} if rename else {})
    if arguments.ema and rename and not source.averages:
        raise file_error(source.path, "holds no moving averages that it says whose they are", "Leave out --ema.")
    labels = {entry: entry.label for entry in source.entries.values() if _is_wanted(entry, arguments)}
    containers = list(wrappers(source, labels))

    def is_ignored(entry: Entry, *names: str) -> bool:
        return ignore.leave_out([*names, *(name for wrapper in containers for name in stored_names(entry, wrapper))])

    ignored = {entry for entry in source.entries.values() if entry not in labels and is_ignored(entry)}
    stored = [*labels.items(), *((held, alias) for alias, held in source.aliases.items() if held in labels)]
    after, faults = _renamed([label for _, label in stored], containers, options)
    selected: dict[str, Entry] = {}
    for (entry, label), new in zip(stored, after, strict=True):
        if is_ignored(entry, label, new):
            continue
        if new in selected:
            faults.append(f"'{selected[new].label}' and '{label}' would both be called '{new}'.")
        selected[new] = _average_of(entry, label, source, ignored, faults) if arguments.ema else entry
    if faults:
        raise file_error(source.path, " ".join(faults).rstrip("."))
    return selected


def _renamed(labels: list[str], wrappers: list[str], options: Options) -> tuple[list[str], list[str]]:
    """The new names, and a fault for each idle rule. As in a load, rules may leave out a wrapper like state_dict/."""
    attempts = [
        renaming.renamed([label.removeprefix(wrapper) for label in labels], options.rename) for wrapper in wrappers
    ]
    names, idle = next((attempt for attempt in attempts if not attempt.faults), attempts[0])
    return [options.prefix_with_slash + name for name in names], [str(Problem.of(fault)) for fault in idle]


def _average_of(entry: Entry, label: str, source: Source, ignored: set[Entry], faults: list[str]) -> Entry:
    averages = [other for other in source.averages.get(entry, ()) if other not in ignored]
    if len(averages) > 1:
        faults.append(f"'{label}' has several averages: {some(e.label for e in averages)}. --ignore all but one.")
    return averages[0] if averages else entry
