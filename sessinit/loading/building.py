"""Building a model and loading it, without making the random values that the load would overwrite."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from sessinit.backends import frameworks
from sessinit.backends.variables import copies_of
from sessinit.core.live import Native, Variable
from sessinit.loading import immediate
from sessinit.loading.chain import Chain
from sessinit.report.report import Report

M = TypeVar("M")


def build(make_chain: Callable[[], Chain], make_model: Callable[[], M]) -> tuple[M, Report]:
    backend = frameworks.in_use()
    if backend is None or backend.NAME != frameworks.TENSORFLOW:  # only there can a variable's first use be noticed
        model = make_model()
        return model, immediate.load_newest(make_chain(), make_chain, model)[0]
    from sessinit.backends.keras.placeholders import Placeholders

    placeholders = Placeholders()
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
        report, _ = immediate.load_newest(chain(), chain, model, before_writing)
    except BaseException:
        writing.clear()  # somebody may still hold the model
        raise
    finally:
        placeholders.finish(writing)
    return model, report
