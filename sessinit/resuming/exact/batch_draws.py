"""Random draws that winding leaves out although the data depends on them: those of batch hooks, and of PyTorch's steps.

Whenever the data draws from a generator that they use too, winding needs the state in which they left it. That state
is kept in the generators' history, under the event that it follows. If the data draws for every batch, only the last
few states are kept, and those of each pass's first batch, during which JAX's data shuffles. That is enough for data
that remembers no other draws.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sessinit.backends import frameworks, libraries
from sessinit.backends.keras import callback_state, fit_loop
from sessinit.backends.keras.fit_loop import Model
from sessinit.resuming.exact.generators import Generators, States

# Keys of the history, each with the names of generators.
_USED, _RACED, _FORGOTTEN = "used for batches", "used by the data's thread", "forgotten"
_KEPT = 8  # more batches than Keras reads ahead


class BatchDraws:
    def __init__(self, generators: Generators, model: Model, arguments: Mapping[str, Any]) -> None:
        self._generators, backend, data = generators, frameworks.name_of(model), arguments.get("x")
        self._steps_draw = backend == frameworks.TORCH  # there a step is Python, and is given its batches
        self._is_needed = self._steps_draw or any(map(_may_draw, fit_loop.given_callbacks(arguments)))
        self._has_thread = backend == frameworks.TENSORFLOW or libraries.is_tensorflow(data, "DatasetV2")
        dataset = getattr(data, "dataset", data)
        self._is_stream = not hasattr(dataset, "__len__") or libraries.is_torch_stream(dataset)
        self._epoch = 0
        self._last_key = ""
        self._left: States = {}  # the generators after that event
        self._recent: dict[bool, deque[str]] = defaultdict(deque)  # keys between batches, of training and validation

    def key(self, event: str, arguments: Sequence[Any]) -> str:
        """It must hear of every event, in order."""
        if event == "on_epoch_begin":
            self._epoch = arguments[0]
        return f"{event} {self._epoch} {arguments[0] if 'batch' in event else ''}"

    def _names(self, kind: str) -> States:
        return self._generators.history.setdefault(kind, {})

    def _changed(self, now: States) -> States:
        return {name: "" for name, state in self._left.items() if now.get(name) != state}

    @contextlib.contextmanager
    def recording(self, event: str, arguments: Sequence[Any]) -> Iterator[None]:
        """A block in which the callbacks hear of the event."""
        key = self.key(event, arguments)
        if not self._is_needed:
            yield
            return
        before = self._generators.of_python()
        if self._steps_draw and event.endswith("batch_end"):
            self._names(_USED).update(self._changed(before))
            self._settle({}, event)
        else:
            self._settle(self._changed(before), event)
        self._left = before
        yield
        after = self._generators.of_python()
        if "batch" in event or "test" in event:
            self._names(_USED).update(self._changed(after))
        if shared := self._names(_USED).keys() - self._names(_RACED).keys():
            self._generators.history[key] = {name: after[name] for name in shared & after.keys()}
        self._last_key, self._left = key, after

    def _settle(self, drawn: States, event: str) -> None:
        """Keep the last event's states only if the data has since drawn from them."""
        history, is_between_batches = self._generators.history, "batch" in event and "batch" in self._last_key
        if is_between_batches and self._has_thread:  # its draws and the hooks' have no fixed order, even in one run
            self._names(_RACED).update(drawn)
        left = history.pop(self._last_key, {})
        if needed := {name: left[name] for name in left.keys() & drawn.keys() - self._names(_RACED).keys()}:
            history[self._last_key] = needed
            if is_between_batches and not self._last_key.endswith(" 0"):
                recent = self._recent["train" in event]
                recent.append(self._last_key)
                if len(recent) > _KEPT:
                    self._names(_FORGOTTEN).update(dict.fromkeys(history.pop(recent.popleft()), ""))

    def sources_of_chance(self) -> list[str]:
        if not self._is_stream:
            return []
        return [
            f"a batch hook or a step draws from the global {name} generator in turn with a stream of data. "
            "Give one of them a generator of its own"
            for name in sorted(self._names(_FORGOTTEN))
        ]


def _may_draw(callback: callback_state.Callback) -> bool:
    return not callback_state.is_of_library(type(callback)) or libraries.is_keras(callback, "LambdaCallback")
