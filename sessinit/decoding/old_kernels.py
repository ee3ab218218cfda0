"""The convolutions' kernels of Keras 1 and of Keras on Theano.

Keras 1 has two orders of axes: dim_ordering="tf" is (rows, columns, in, out), and "th" is (out, in, rows, columns).
"""

from collections.abc import Iterable

from sessinit.conventions import old_keras
from sessinit.conventions.layer_names import automatic_kind, kind_of
from sessinit.conventions.writers import THEANO
from sessinit.core.conversions import Flip, Transpose
from sessinit.core.entries import Entry, Shape
from sessinit.core.errors import file_error, some
from sessinit.core.live import Variable
from sessinit.core.value import Value, convert
from sessinit.sources.keras.legacy import is_keras_1_kernel
from sessinit.sources.source import Source


def _kinds(entry: Entry, variable: Variable) -> list[str]:
    """Its layer's class and base classes. Without a layer, only an automatic name in the file shows the class."""
    if variable.layer:
        return [kind_of(cls.__name__) for cls in variable.layer.cls.__mro__]
    return [automatic_kind(entry.variable_name.rpartition("_W")[0]) or ""]


def is_kernel(entry: Entry, variable: Variable) -> bool:
    """Whether either side's name shows a convolution's kernel."""
    is_named_so = "kernel" in variable.leaf or "kernel" in entry.variable_name.rpartition("/")[2]
    return len(variable.sizes) > 2 and (is_named_so or is_keras_1_kernel(entry))


def is_flipped(entry: Entry, variable: Variable, written_by: str) -> bool:
    return written_by == THEANO and old_keras.is_flipped_on_theano(entry.variable_name, *_kinds(entry, variable))


def is_swapped(entry: Entry, variable: Variable) -> bool:
    """Keras 1's transposed convolutions have their inputs and outputs where its plain ones do."""
    return is_keras_1_kernel(entry) and len(entry.shape) == 4 and "conv2dtranspose" in _kinds(entry, variable)


def axes_from(rank: int) -> dict[str, Shape]:
    """For each ordering, the transposition that gives today's."""
    return {"tf": tuple(range(rank)), "th": (*range(2, rank), 1, 0)}


def _from_th(shape: Shape) -> Shape:
    return (*shape[2:], shape[1], shape[0])


def _recorded_ordering(entry: Entry) -> str:
    return str((entry.settings or {}).get("dim_ordering", ""))


def fitting_orderings(entry: Entry, variable: Variable) -> list[str]:
    """Those in which a kernel of Keras 1 has the variable's shape."""
    wanted, shapes = variable.sizes, {"tf": entry.shape, "th": _from_th(entry.shape)}
    if is_swapped(entry, variable):
        wanted = (*wanted[:-2], wanted[-1], wanted[-2])
    if len(wanted) == 3:  # its Convolution1D has one column
        wanted = (wanted[0], 1, *wanted[1:])
    return [ordering for ordering, shape in shapes.items() if shape == wanted]


def ordering_of(entry: Entry, variable: Variable) -> str:
    """The order of its axes, or "" if neither the file nor the variable's shape shows it."""
    if not is_keras_1_kernel(entry):
        return "tf"
    fitting = fitting_orderings(entry, variable)
    return _recorded_ordering(entry) or (fitting[0] if len(fitting) == 1 else "")


def converted(value: Value, variable: Variable, ordering: str, written_by: str) -> Value:
    """In today's layout if its ordering is "tf", and in PyTorch's if that is "th"."""
    entry, rank = value.entries[0], len(value.shape or ())
    if is_flipped(entry, variable, written_by):
        value = convert(Flip(tuple(range(2, rank) if ordering == "th" else range(rank - 2))), value)
    if is_swapped(entry, variable):
        value = convert(Transpose((1, 0, 2, 3) if ordering == "th" else (0, 1, 3, 2), "Keras 1"), value)
    return value


def require_none_misread(source: Source, entries: Iterable[Entry]) -> None:
    """For entries that go into a new file, which cannot record that Keras 1 wrote them."""
    if lost := [e.label for e in entries if is_keras_1_kernel(e) and _may_be_misread(e, source.written_by)]:
        cause = (
            f'Keras 1 wrote {some(lost, 3)}, which may have dim_ordering="th" or belong to a transposed convolution, '
            "and the new file could not show that"
        )
        raise file_error(source.path, cause, "Load it into its model, and save that.")


def _may_be_misread(kernel: Entry, written_by: str) -> bool:
    """Whether its axes could be mistaken without a misfit: by Theano's flip, or because their sizes are equal."""
    shape = kernel.shape
    if _recorded_ordering(kernel) != "tf" and (written_by == THEANO or _from_th(shape) == shape):
        return True
    layer = kernel.variable_name.rpartition("_W")[0]
    return len(shape) == 4 and shape[2] == shape[3] and automatic_kind(layer) not in ("conv1d", "conv2d")
