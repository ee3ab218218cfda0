"""A load into what exists now: match, check, commit, report."""

import contextlib
from collections.abc import Callable

from sessinit.backends import kinds
from sessinit.core.errors import SessInitError
from sessinit.loading import late_slots, rounds
from sessinit.loading.chain import Chain, OpenChain
from sessinit.report.report import Report

_RETRIES = 3


def _nobody(variables: object) -> None:
    pass


def load(chain: Chain, subject: object, assign: bool, before_writing: rounds.Notice = _nobody) -> Report:
    with kinds.outside_traces(subject), contextlib.closing(OpenChain(chain)) as opened:
        opened.prepare(kinds.model_in(subject))
        state = rounds.Load(opened, subject, before_writing)
        if assign:
            late_slots.create_now(state)
        state.round(assign=assign, together=assign)
        if assign:
            late_slots.fill_on_creation(state)
            state.log()
        return state.report


def load_newest(
    chain: Chain, make_chain: Callable[[], Chain], subject: object, before_writing: rounds.Notice = _nobody
) -> tuple[Report, Chain]:
    """Load the chain. If it resumes from a save that is rotated away meanwhile, make it again for the next one."""
    for _ in range(_RETRIES):
        try:
            return load(chain, subject, True, before_writing), chain
        except SessInitError:
            if not chain.run or not chain.run.is_gone():
                raise
        chain = make_chain()
    return load(chain, subject, True, before_writing), chain
