"""The source's entries under the names that the options give them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from sessinit.core import roles
from sessinit.core.errors import SessInitError, some
from sessinit.core.value import Value
from sessinit.matching import renaming
from sessinit.matching.plan import Context
from sessinit.transforms.regroup import Regroup, join_values, split_value

STORED_VARIABLE_NAMES = "stored variable names"


@dataclass
class View:
    naming: str
    wrapper: str
    values: dict[str, list[Value]] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)
    rule_faults: list[str] = field(default_factory=list)  # the rules were not written for this view
    faults: list[str] = field(default_factory=list)


def views(context: Context) -> Iterator[View]:
    """One view for each way that the file names its entries, and each depth of wrapper."""
    listing = context.listing
    entries = [entry for entry in listing.entries.values() if entry.role != roles.METADATA]
    namings = {
        STORED_VARIABLE_NAMES: {entry.name: entry.variable_name for entry in entries if entry.variable_name},
        "": {entry.name: entry.label for entry in entries},
    }
    if context.options.rename or listing.tree:
        keys = {entry.name: entry.name for entry in entries}
        namings["stored keys"] = keys
        namings["stored paths"] = {key: key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for key in keys}
    tried = []
    for naming, names in namings.items():
        if (names or not naming) and names not in tried:
            tried.append(names)
            yield from (_view(context, naming, names, wrapper) for wrapper in renaming.wrappers(listing, names))


def _view(context: Context, naming: str, names: dict[str, str], wrapper: str) -> View:
    listing, options = context.listing, context.options
    view = View(naming, wrapper)
    stored = [*names.items(), *((held, alias) for alias, held in listing.aliases.items())]
    if options.ema:
        paired = set(listing.averages.values())
        lone = [(key, roles.bare(name)) for key, name in names.items() if key not in paired]
        stored += [(key, name.removesuffix(roles.EMA_SUFFIX)) for key, name in lone if name.endswith(roles.EMA_SUFFIX)]
    before = [name.removeprefix(wrapper) for _, name in stored]
    after, view.rule_faults = renaming.renamed(before, options.rename)
    prefix = options.prefix and options.prefix + "/"
    final = [prefix + roles.bare(name) for name in after]
    for (key, _), old, new in zip(stored, before, final, strict=True):
        view.names.setdefault(key, [])[:0] = roles.bare(old), new
        view.values.setdefault(spelling(context, new), []).append(context.value_of(listing.entries[key]))
    if options.rename and len(view.values) < len(final):
        kept = [i for i, (key, _) in enumerate(stored) if not context.ignores_entry(key)]
        view.faults += renaming.collisions([before[i] for i in kept], [final[i] for i in kept])
    for pattern, how in options.transform.items():
        if isinstance(how, Regroup):
            _regroup(view, spelling(context, pattern), [spelling(context, name) for name in how.names], how)
    return view


def spelling(context: Context, name: str) -> str:
    return name.replace(".", "/") if context.torch else name


def _regroup(view: View, pattern: str, names: list[str], how: Regroup) -> None:
    lead = names[0] if how.joins else pattern
    rule = f"transform '{pattern}' ({'join' if how.joins else 'split'})"
    if any(name.count("*") != pattern.count("*") for name in names):
        view.faults.append(f"{rule}: each name needs as many * as the pattern has.")
        return
    expression = re.compile("(.*)".join(map(re.escape, lead.split("*"))))
    matches = [match for name in view.values if (match := expression.fullmatch(name))]
    if not matches:
        view.rule_faults.append(f"{rule} finds no '{lead}'. After renaming, the names are like {some(view.values, 3)}.")
    for match in matches:
        whole, *pieces = (_filled(template, match.groups()) for template in (pattern, *names))
        try:
            if how.joins:
                if absent := [piece for piece in pieces if len(view.values.get(piece, ())) != 1]:
                    raise SessInitError(f"there is no single {some(absent)}")
                made = {whole: join_values([view.values.pop(piece)[0] for piece in pieces], how.axis)}
            else:
                parts = split_value(view.values.pop(whole)[0], len(pieces), how.axis, how.sizes)
                made = dict(zip(pieces, parts, strict=True))
        except SessInitError as error:
            view.faults.append(f"{rule} on {match[0]}: {error}.")
            continue
        for name, value in made.items():
            view.values.setdefault(name, []).append(value)


def _filled(template: str, captured: tuple[str, ...]) -> str:
    return "".join(literal + text for literal, text in zip(template.split("*"), (*captured, ""), strict=True))
