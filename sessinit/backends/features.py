"""What only some libraries can do during a load. `loading` asks here, so that it names none of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from sessinit.backends.keras import training
from sessinit.backends.keras.freezing import Freezer
from sessinit.backends.keras.protocols import KerasModel
from sessinit.backends.target import Target
from sessinit.core.errors import require
from sessinit.core.live import Module, Native

if TYPE_CHECKING:
    from sessinit.backends.tensorflow.first_use import Watch

__all__ = ["Freezer", "create_slots", "has_optimizer", "owner_finder", "watch_first_uses"]


def has_optimizer(model: object) -> bool:
    """Whether the model holds an optimizer that `kinds.WithOptimizer` would list beside its weights."""
    return training.is_compiled(model)


def create_slots(model: object) -> None:
    training.build_optimizer(cast(KerasModel, model))


def watch_first_uses(on_use: Callable[[Native], None]) -> Watch:
    from sessinit.backends.tensorflow import first_use, handles

    require(handles.works(), "deferred() does not work with this TensorFlow. Build the model, then call init().")
    return first_use.Watch(on_use)


def owner_finder(target: Target) -> Callable[[Native], Module | None]:
    """A function that tells which of the target's unbuilt modules has made a new variable."""
    from sessinit.backends.tensorflow import first_use

    return first_use.Growing(target).owner_of
