"""A source's entries under the names that the renaming options give them."""

import argparse

from sessinit.core import roles
from sessinit.core.errors import file_error
from sessinit.core.stored import Entry
from sessinit.matching import renaming
from sessinit.matching.options import make_options
from sessinit.matching.patterns import Patterns
from sessinit.sources.source import Source


def select(source: Source, arguments: argparse.Namespace, rename: bool, ignore: Patterns) -> dict[str, Entry]:
    options = make_options({"prefix": arguments.prefix, "rename": dict(arguments.rename)} if rename else {})
    chosen = {}
    for name, entry in source.entries.items():
        # A graph or an iterator means nothing outside the checkpoint that it describes.
        if entry.role == roles.METADATA or entry.dtype == "variant":
            continue
        if entry.role == roles.AVERAGE and arguments.ema:
            continue
        if entry.role == roles.WEIGHT or not arguments.weights_only:
            chosen[name] = entry
    if arguments.ema and rename and not source.averages:
        raise file_error(source.path, "holds no moving averages", "Leave out --ema.")
    labels = {name: entry.label for name, entry in chosen.items()}
    stored = [*labels.items(), *((held, alias) for alias, held in source.aliases.items() if held in chosen)]
    # As in a load, rules may be written for the names inside a wrapper such as state_dict/.
    faults: list[str] = []
    for wrapper in renaming.wrappers(source, labels):
        before = [label.removeprefix(wrapper) for _, label in stored]
        after, found = renaming.renamed(before, options.rename)
        faults = (faults or found) if found else []
        if not found:
            break
    selected: dict[str, Entry] = {}
    for (name, label), new in zip(stored, after, strict=True):
        new = f"{options.prefix}/{new}" if options.prefix else new
        if ignore.matching([label, new, roles.bare(name)]):
            continue
        if new in selected:
            faults.append(f"'{selected[new].label}' and '{label}' would both be called '{new}'.")
        selected[new] = source.entries[source.averages.get(name, name) if arguments.ema else name]
    if faults:
        raise file_error(source.path, " ".join(faults).rstrip("."))
    return selected


def idle_warnings(ignore: Patterns) -> list[str]:
    return [f"--ignore '{pattern}' hits nothing." for pattern in ignore.idle()]
