"""Matching one layer that has just been built, without matching the whole model again.

An earlier plan for the whole model says which entries the layer can expect. The last plan checks every guess.
"""

from dataclasses import replace

from sessinit.conventions.layer_names import has_counters
from sessinit.core.entries import Entry
from sessinit.core.faults import Kind
from sessinit.core.live import Model, Module
from sessinit.core.stored import Listing
from sessinit.decoding.decode import decode
from sessinit.matching.request import Request
from sessinit.planning.plan import Plan
from sessinit.planning.planner import make_plan, plan_for


class LayerPlanner:
    def __init__(self, plan: Plan, model: Model) -> None:
        self._plan, self._model = plan, model
        self._by_scope: dict[str, list[Entry]] = {}
        is_by_name = not (plan.listing.tree or plan.is_stated or plan.options.regroups or plan.listing.aliases)
        if is_by_name and plan.assignments:
            for entry in plan.unused:
                name = plan.names[entry].after if entry in plan.names else plan.current_name(entry)
                parts = _with_slashes(name).split("/")
                for depth in range(1, len(parts)):
                    self._by_scope.setdefault("/".join(parts[:depth]), []).append(entry)

    def plan_for(self, module: Module, part: Model) -> Plan | None:
        """`part`: the module as it is now. None if only the whole model can tell."""
        if expected := self._plan.expected.get(module):
            request = Request(self._only(expected.entries), part, self._plan.options, partial=True)
            pairing = expected.pair(request)
            pairing.names = {entry: self._plan.names[entry] for entry in expected.entries if entry in self._plan.names}
            pairing.wrapper = self._plan.wrapper
            decode(request, pairing)
            plan = plan_for(request, pairing)
        elif entries := self._named_like(module):
            plan = make_plan(self._only(entries), part, self._plan.options, partial=True)
            plan = replace(plan, faults=tuple(fault for fault in plan.faults if fault.kind is not Kind.OPTION))
        else:
            return None
        return None if plan.faults else plan

    def _named_like(self, module: Module) -> list[Entry]:
        scopes = (_with_slashes(name.text) for name in self._model.unbuilt.get(module, ()))
        known = [scope for scope in scopes if scope in self._by_scope]
        # A counter means something only among the model's others.
        if any(has_counters(scope.split("/"), self._model.layer_kinds) for scope in known):
            return []
        return self._by_scope[max(known, key=len)] if known else []

    def _only(self, entries: list[Entry]) -> Listing:
        whole = self._plan.listing
        listing = Listing(whole.path, whole.format, {entry.name: entry for entry in entries}, None, whole.structure)
        listing.averages, listing.written_by, listing.names_only = whole.averages, whole.written_by, whole.names_only
        return listing


def _with_slashes(name: str) -> str:
    return name.replace(".", "/")
