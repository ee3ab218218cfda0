"""Building a model and loading it, without making the random values that the load would overwrite."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import tensorflow as tf

from sessinit.core.live import Variable
from sessinit.loading import immediate
from sessinit.loading.chain import Chain
from sessinit.report.report import Report
from sessinit.targets.placeholders import Placeholders

M = TypeVar("M")


def build(make_chain: Callable[[], Chain], make_model: Callable[[], M]) -> tuple[M, Report]:
    placeholders = Placeholders()
    writing: list[tf.Variable] = []

    def before_writing(variables: Iterable[Variable]) -> None:
        writing.extend(copy for variable in variables for part in variable.parts for copy in part.copies)
        placeholders.overwriting(writing)

    def is_new(variables: Iterable[Variable]) -> bool:
        return placeholders.has_made(copy for variable in variables for part in variable.parts for copy in part.copies)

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
