"""`init`, `plan` and `build`: loads into the variables that exist now."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from sessinit.backends import frameworks, kinds
from sessinit.backends.variables import copies_of
from sessinit.core.errors import SessInitError
from sessinit.core.live import Native, Variable
from sessinit.loading.chain import Chain, OpenChain
from sessinit.loading.load import Load, Notice
from sessinit.report.report import Report

M = TypeVar("M")
_RETRIES = 3


def load(chain: Chain, subject: object, assign: bool, before_writing: Notice | None = None) -> Report:
    with kinds.outside_traces(subject), contextlib.closing(OpenChain(chain)) as opened:
        opened.prepare(kinds.model_in(subject))
        state = Load(opened, subject, before_writing)
        if assign:
            state.create_slots()
            state.round(together=True)
            state.fill_later_slots()
            state.log()
        else:
            state.round(assign=False)
        return state.report


def load_newest(
    chain: Chain, make_chain: Callable[[], Chain], subject: object, before_writing: Notice | None = None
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


def build(make_chain: Callable[[], Chain], make_model: Callable[[], M]) -> tuple[M, Report]:
    """Make a model and load it, without making the random values that the load would overwrite."""
    backend = frameworks.in_use()
    if backend is None:
        model = make_model()
        return model, load_newest(make_chain(), make_chain, model)[0]
    placeholders = backend.new_placeholders()
    writing: list[Native] = []

    def before_writing(variables: Iterable[Variable]) -> None:
        writing.extend(copies_of(variables))
        placeholders.overwriting(writing)

    def is_new(variables: Iterable[Variable]) -> bool:
        return placeholders.has_made(copies_of(variables))

    def chain() -> Chain:
        return replace(make_chain(), is_disposable=is_new)

    try:
        with placeholders.creations():
            model = make_model()
        report, _ = load_newest(chain(), chain, model, before_writing)
    except BaseException:
        writing.clear()  # somebody may still hold the model
        raise
    finally:
        placeholders.finish(writing)
    return model, report
