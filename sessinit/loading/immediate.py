"""A load into what exists now: match, check, commit, report."""

import contextlib

from sessinit.loading import rounds, slots
from sessinit.loading.chain import Chain, OpenChain
from sessinit.report import render
from sessinit.report.report import Report
from sessinit.targets import backends


def load(chain: Chain, subject: object, assign: bool) -> Report:
    with backends.outside_traces(subject), contextlib.closing(OpenChain(chain)) as opened:
        state = rounds.Load(opened, subject)
        state.round(assign=assign, together=assign)
        if assign:
            slots.fill_on_creation(state)
            render.log(state.report)
        return state.report
