"""Random draws that winding leaves out although the data depends on them: those of batch hooks, and of PyTorch's steps.

Whenever the data draws from a generator that they use too, winding needs the state in which they left it. That state
is kept in the history of `Steering`, under the event that it follows. If the data draws for every batch, the older
states are dropped. That is harmless where the data remembers nothing of those draws. Otherwise a restart is refused,
as it is where the data draws on a thread while a hook draws too, in no fixed order.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from sessinit.backends import frameworks, libraries
from sessinit.backends.keras import callback_reach, callback_state, fit_loop
from sessinit.backends.keras.fit_loop import Model
from sessinit.core.errors import file_error
from sessinit.core.warnings import Warn
from sessinit.report import render
from sessinit.resuming.exact.generators import States, get_states
from sessinit.resuming.exact.steering import Steering

# Keys of the history, each with the names of generators.
_USED, _RACED, _LOST = "used for batches", "used by the data's thread", "lost"
_DATA = {"train": "x", "test": "validation_data"}
_KEPT, _KEPT_IF_REMEMBERED = 8, 256  # states; the first is more batches than Keras reads ahead
_WAY_OUT = "Give the data a generator of its own, such as np.random.default_rng(seed)."


class BatchDraws:
    def __init__(self, steering: Steering, model: Model, arguments: Mapping[str, Any]) -> None:
        self._steering, self._model = steering, model
        backend, data = frameworks.name_of(model), arguments.get("x")
        self._steps_draw = backend == frameworks.TORCH  # there a step is Python, and is given its batches
        callbacks = fit_loop.given_callbacks(arguments)
        self._is_needed = self._steps_draw or any(map(_may_draw, callbacks))
        self._has_thread = backend == frameworks.TENSORFLOW or libraries.is_tensorflow(data, "DatasetV2")
        # A change during a hook may be the work of the data's thread, so there the hook's code must bear it out.
        self._named = callback_reach.generators_of_batch_hooks(callbacks) if self._has_thread else set()
        self._datasets = {job: _dataset(arguments.get(name)) for job, name in _DATA.items()}
        self._summaries: dict[str, object] = {}  # of each dataset's attributes, when it last drew
        self._epoch = 0
        self._last_key = ""
        self._left: States = {}  # the generators after that event
        self._recent: dict[tuple[str, bool], deque[str]] = defaultdict(deque)  # the keys that are kept for now

    def key(self, event: str, arguments: Sequence[Any]) -> str:
        """It must hear of every event, in order."""
        if event == "on_epoch_begin":
            self._epoch = arguments[0]
        return f"{event} {self._epoch} {arguments[0] if 'batch' in event else ''}"

    def _names(self, kind: str) -> States:
        return self._steering.history.setdefault(kind, {})

    def _changed(self, now: States) -> States:
        return {name: "" for name, state in self._left.items() if now.get(name) != state}

    @contextlib.contextmanager
    def recording(self, event: str, arguments: Sequence[Any]) -> Iterator[None]:
        """A block in which the callbacks hear of the event."""
        key = self.key(event, arguments)
        if not self._is_needed:
            yield
            return
        before = get_states(self._model)
        if self._steps_draw and event.endswith("batch_end"):
            self._names(_USED).update(self._changed(before))
            self._settle({}, event)
        else:
            self._settle(self._changed(before), event)
        self._left = before
        yield
        after = get_states(self._model)
        if "batch" in event or "test" in event:
            self._names(_USED).update(self._changed(after))
        if shared := self._names(_USED).keys() - self._names(_RACED).keys():
            self._steering.history[key] = {name: after[name] for name in shared & after.keys()}
        self._last_key, self._left = key, after
        self._lose(self._named & self._names(_USED).keys() & self._names(_RACED).keys())

    def _settle(self, drawn: States, event: str) -> None:
        """Keep the last event's states only if the data has since drawn from them."""
        history, is_between_batches = self._steering.history, "batch" in event and "batch" in self._last_key
        if is_between_batches and self._has_thread:
            # A pass's first step waits for the data, which may shuffle then. After that the thread runs on its own.
            is_first_step = self._last_key.endswith(" 0") and event.endswith("end")
            self._names(_RACED).update({name: "" for name in drawn if not (is_first_step and name in self._named)})
        left = history.pop(self._last_key, {})
        if needed := {name: left[name] for name in left.keys() & drawn.keys() - self._names(_RACED).keys()}:
            history[self._last_key] = needed
            job = "train" if "train" in event else "test"
            is_remembered = self._may_remember(job)
            if is_between_batches and not self._last_key.endswith(" 0"):
                recent = self._recent[job, is_remembered]
                recent.append(self._last_key)
                if len(recent) > (_KEPT_IF_REMEMBERED if is_remembered else _KEPT):
                    dropped = history.pop(recent.popleft())
                    if is_remembered:
                        self._lose(dropped.keys())

    def _may_remember(self, job: str) -> bool:
        """Whether the data's latest draws may shape later batches: it is a stream, or its attributes have changed."""
        dataset = self._datasets[job]
        if not hasattr(dataset, "__len__") or libraries.is_torch_stream(dataset):
            return True
        before, self._summaries[job] = self._summaries.get(job), callback_state.summary(getattr(dataset, "__dict__", 0))
        return before != self._summaries[job]

    def _lose(self, names: Set[str]) -> None:
        for name in sorted(names - self._names(_LOST).keys()):
            self._names(_LOST)[name] = ""
            render.warn(Warn.RESTART_REFUSED(cause=_taking_turns(name), way_out=_WAY_OUT))


def require_repeatable(path: str, histories: Iterable[Mapping[str, States]]) -> None:
    """`histories`: those of all workers, so that all of them refuse."""
    for history in histories:
        for name in history.get(_LOST, {}):
            way_out = f"Pass rewind_data=False to start the data afresh at this step. For a new run: {_WAY_OUT}"
            raise file_error(path, _taking_turns(name), way_out)


def _taking_turns(name: str) -> str:
    return (
        f"the data draws from the global {name} generator in turn with a batch hook or a step, "
        "so its batches cannot be repeated"
    )


def _dataset(data: object) -> object:
    return getattr(data, "dataset", data)  # that of a DataLoader


def _may_draw(callback: callback_state.Callback) -> bool:
    return not callback_state.is_of_library(type(callback)) or libraries.is_keras(callback, "LambdaCallback")
