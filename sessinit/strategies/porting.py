"""PortFrom, compare and export."""

import numbers
import os
from collections.abc import Sequence

from sessinit.backends import kinds
from sessinit.core.errors import SessInitError, require, some
from sessinit.derived.live_models import is_live
from sessinit.loading.chain import Chain, Link
from sessinit.mappings.mapping import WeightMapping, as_mapping
from sessinit.matching.options import make_options
from sessinit.report.comparison import Comparison
from sessinit.report.outcome import Exported
from sessinit.report.render import warn
from sessinit.sources import files
from sessinit.strategies.base import SessionInit

Outputs = str | int | Sequence[str | int] | None
_PORT_OPTIONS = {"ignore", "strict", "progress", "weights_only", "ignore_mismatch"}


def _require_runnable(original: object, tolerance: float) -> None:
    if not isinstance(original, (str, os.PathLike)) and not is_live(original):
        raise SessInitError(
            "The original must be a torch.nn.Module, a Keras model, a loaded SavedModel, a session or the path of a "
            f"file that holds its graph, not {type(original).__name__}. For weights alone, use SmartInit."
        )
    require(isinstance(tolerance, numbers.Real) and tolerance >= 0, f"tolerance must be a number, not {tolerance!r}.")


def _as_names(outputs: Outputs) -> list[str] | None:
    if outputs is None:
        return None
    names = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    is_sound = bool(names) and all(isinstance(name, (str, int)) for name in names)
    require(is_sound, f"outputs must be a name or a position, or a list of them, not {outputs!r}.")
    return [str(name) for name in names]


class PortFrom(SessionInit):
    """Fills a Keras model from another implementation of the same network, pairing layers by running both.

    It succeeds only if the outputs agree. Otherwise the error's `comparison` says where they part, and why.

    Args:
        original: A torch.nn.Module, a Keras 3 or tf_keras model, a loaded SavedModel, a session, or the path of an
            ONNX file, a SavedModel, a frozen graph or a checkpoint with its .meta.
        inputs: What the original takes: one tensor, a tuple of arguments, or a dict by keyword or tensor name.
        model_inputs: What the model takes. By default the same values, under its names and in its order of axes.
        outputs: Which of the original's values the model's outputs must equal, in order: keys or positions of its
            outputs, or names of its modules or tensors. By default outputs are paired by key or position.
        tolerance: The largest difference allowed, over the largest output that is no mask or outlier.
        **options: `ignore`, `strict` and `progress`, as for SmartInit.

    >>> original = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="other")])
    >>> report = PortFrom(original, np.random.rand(3, 4)).init(model)
    >>> report.loaded["fc/kernel"].entry, report.loaded["fc/kernel"].reason
    ('other/kernel', 'run')
    """

    def __init__(
        self,
        original: object,
        inputs: object,
        model_inputs: object = None,
        *,
        outputs: Outputs = None,
        tolerance: float = 1e-4,
        **options: object,
    ) -> None:
        _require_runnable(original, tolerance)
        self._options = make_options(options)
        if others := [
            name for name, value in options.items() if name not in _PORT_OPTIONS and (name == "only" or value)
        ]:
            raise SessInitError(f"PortFrom finds the pairs and conversions itself, so it takes no {some(others)}.")
        self._arguments = original, inputs, model_inputs, _as_names(outputs), tolerance

    def _chain(self) -> Chain:
        from sessinit.porting.port import Port

        port = Port(*self._arguments)
        return Chain([Link(port.open, self._options, port)], self._options.strict)


def compare(
    original: object,
    model: object,
    inputs: object,
    model_inputs: object = None,
    *,
    outputs: Outputs = None,
    tolerance: float = 1e-4,
) -> Comparison:
    """Run a model beside its original, and find the first layer that differs and the cause. It changes neither.

    Args:
        original: A torch.nn.Module, a Keras 3 or tf_keras model, a loaded SavedModel, a session, or the path of an
            ONNX file, a SavedModel, a frozen graph or a checkpoint with its .meta.
        model: A Keras 3 or tf_keras model, however it was loaded.
        inputs: What the original takes: one tensor, a tuple of arguments, or a dict by keyword or tensor name.
        model_inputs: What the model takes. By default the same values, under its names and in its order of axes.
        outputs: Which of the original's values the model's outputs must equal, in order: keys or positions of its
            outputs, or names of its modules or tensors. By default outputs are paired by key or position.
        tolerance: The largest difference allowed, over the largest output that is no mask or outlier.

    >>> original = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> comparison = compare(original, model, np.random.rand(3, 4))
    >>> comparison.ok, comparison.first
    (False, 'fc')
    """
    from sessinit.porting import comparing

    _require_runnable(original, tolerance)
    with kinds.outside_traces(model):
        return comparing.compare(original, model, inputs, model_inputs, _as_names(outputs), tolerance)


def export(
    model: object,
    path: files.PathLike,
    *,
    mapping: WeightMapping | files.PathLike | None = None,
    names: dict[str, str] | None = None,
    layout: str | None = None,
) -> Exported:
    """Write a model's weights, one tensor at a time, and put the file in place only once it is complete.

    Args:
        model: Anything that `init` takes.
        path: NAME.safetensors, NAME.npz, or a checkpoint prefix. A file there is replaced only if each of its
            tensors is written again.
        mapping: A `report.mapping` or the path of a saved one. The file then has the names and layouts of that
            load's source. Without one, it has the model's own.
        names: What to call the layers or variables that the source has no place for, such as {"head": "classifier"}.
        layout: "torch" or "tensorflow", for the tensors in `names`. By default it is the source's.

    Returns:
        A record with `written`, `missing` (what the source held and the model never did), `warnings`, and the
        `mapping` that loads the written file.

    >>> report = SmartInit({"fc.weight": np.ones((2, 4), "float32")}, layout="torch").init(model)
    >>> export(model, "back.safetensors", mapping=report.mapping).written
    ['fc.weight']
    """
    from sessinit.porting import exporting

    require(names is None or mapping is not None, "names= adds to a mapping's names, so it needs mapping=.")
    require(layout is None or names is not None, "layout= is for the tensors in names=, and there are none.")
    destination = files.as_path(path)
    with kinds.outside_traces(model):
        target = kinds.open_target(model)
        if mapping is None:
            result = exporting.export_as_named(target, model, destination)
        else:
            result = exporting.export(target, as_mapping(mapping), destination, names, layout)
    for warning in result.warnings:
        warn(warning)
    return result
