"""The first step of a load: a plan for each source."""

from sessinit.loading.chain import OpenChain
from sessinit.matching.plan import Plan
from sessinit.matching.planner import make_plan
from sessinit.targets.target import Target

Plans = dict[int, Plan]  # by position in the chain


def match(opened: OpenChain, target: Target, partial: bool = False) -> Plans:
    """`partial`: the model is still being built."""
    return {
        position: make_plan(source, target.model, opened.link(position).options, partial)
        for position, source in opened.sources.items()
    }
