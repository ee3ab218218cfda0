"""Choosing how a stored matrix or kernel is turned: by `layout=`, by the file's graph, or by its framework."""

from sessinit.conventions.writers import FLAX
from sessinit.core.conversions import Transpose
from sessinit.core.entries import Operand, Shape
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.core.stored import Listing
from sessinit.core.value import Derived, Value, convert
from sessinit.matching.pairing import Pair
from sessinit.transforms import flax_layout, torch_layout, torch_values
from sessinit.transforms.torch_values import Turn, as_stored

_INPUTS_FIRST = (1, 0)  # the axes of a matrix that already lies as TensorFlow's
_LINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RECURRENT = ("LSTM", "GRU", "RNN")


def choose_turn(pair: Pair, kind: str | None, listing: Listing) -> Turn | Fault:
    """`kind`: what `layout=` says of this pair, if anything."""
    if not pair.recipe:
        if len(pair.value.shape or ()) < 2:
            return as_stored
        if kind == flax_layout.KIND or listing.written_by == FLAX:
            return _from_flax(pair, kind)
    operand = _operand_of(pair.value)
    if not _needs_turning(pair, kind, operand):
        return as_stored
    if pair.recipe and kind is None and _may_be_from_keras(pair, listing):
        cause = "it is a PyTorch tensor with Keras's name, and its shape does not show whose layout it has"
        remedy = 'Pass layout="tensorflow" if it comes from Keras on PyTorch, or layout="torch" if it was renamed.'
        return _fault(pair, cause, remedy)
    turn = _from_torch(pair, kind)
    if turn is None:
        return _unknown_layer_fault(pair) if torch_layout.is_matrix(pair.value.shape) else as_stored
    if operand and operand.axes:
        return _after_transposing(operand, turn)
    is_turned = turn is not as_stored and torch_layout.is_matrix(pair.value.shape)
    if operand and is_turned and (kind is None or operand.operator in _RECURRENT):
        return _unknown_operator_fault(pair, operand)
    return turn


def _may_be_from_keras(pair: Pair, listing: Listing) -> bool:
    """Keras on PyTorch keeps its own layout in PyTorch's tensors. A safetensors file declares the one that it has."""
    if "safetensors" in listing.format:
        return False
    is_kernel = all(entry.label.endswith("kernel") for entry in pair.value.entries)
    return is_kernel and pair.value.shape == pair.variable.sizes and torch_layout.is_matrix(pair.value.shape)


def _from_flax(pair: Pair, kind: str | None) -> Turn | Fault:
    if flax_layout.is_transposed_convolution(pair.variable) and kind != torch_values.AS_STORED:
        return flax_layout.transposed_convolution if kind == flax_layout.KIND else _flax_fault(pair)
    return torch_values.KINDS.get(kind or "", as_stored)


def _stated_turn(pair: Pair, kind: str | None) -> Turn | None:
    """A vector has no layout, so its layer's own recipe, such as taking a third of it, still applies."""
    return torch_values.KINDS.get(kind or "") if len(pair.value.shape or ()) > 1 else None


def _needs_turning(pair: Pair, kind: str | None, operand: Operand | None) -> bool:
    variable = pair.variable
    if stated := _stated_turn(pair, kind):
        return stated is not as_stored and bool(pair.recipe or operand)
    if pair.recipe:
        return True
    if not operand or not variable.layer or (operand.axes == _INPUTS_FIRST and pair.value.shape == variable.sizes):
        return False
    return operand.operator in _LINEAR or torch_layout.recipes(variable)[-1].convert is not None


def _from_torch(pair: Pair, kind: str | None) -> Turn | None:
    """From PyTorch's layout to the variable's. None if its layer is of no known kind."""
    return _stated_turn(pair, kind) or (pair.recipe or torch_layout.recipes(pair.variable)[-1]).convert


def _operand_of(value: Value) -> Operand | None:
    operands = [entry.operand for entry in value.entries if entry.operand]
    if len({operand.axes for operand in operands}) > 1:
        return Operand(" and ".join(sorted({operand.operator for operand in operands})), None)
    return operands[0] if operands else None


def _after_transposing(operand: Operand, turn: Turn) -> Turn:
    axes = operand.axes
    if axes is None or list(axes) == sorted(axes):
        return turn

    def turned(target: Shape, value: Value, *partners: Value) -> Value:
        like_torch = convert(Transpose(axes, operand.operator), value)
        result = turn(target, like_torch, *partners)
        if isinstance(result, Derived) and isinstance(result.conversion, Transpose) and result.inputs == (like_torch,):
            both = tuple(axes[axis] for axis in result.conversion.axes)
            return value if list(both) == sorted(both) else convert(Transpose(both, operand.operator), value)
        return result

    return turned


def _fault(pair: Pair, cause: str, remedy: str) -> Fault:
    return Fault(Kind.LAYOUT, cause, remedy, pair.variable, pair.value.entries)


def _state_it(variable: Variable) -> str:
    return (
        f'State it: layout={{"{variable.name}": "linear"}} (or "conv", "conv_transpose", "depthwise"), '
        'or "tensorflow" to take it as stored.'
    )


def _unknown_layer_fault(pair: Pair) -> Fault:
    cause = "it is a PyTorch matrix, and no layer of a known kind says how to turn it"
    return _fault(pair, cause, _state_it(pair.variable))


def _unknown_operator_fault(pair: Pair, operand: Operand) -> Fault:
    if operand.operator in _RECURRENT:
        cause = f"the exporter packed it for ONNX's {operand.operator}, which orders the gates in its own way"
        return _fault(pair, cause, "Load the weights from before the export, or reorder them with transform=.")
    taker = f"the graph takes it by {operand.operator}" if operand.operator else "no operator of the graph takes it"
    return _fault(pair, f"{taker}, so nothing shows its layout", _state_it(pair.variable))


def _flax_fault(pair: Pair) -> Fault:
    cause = "it is the kernel of a Flax transposed convolution, and the file does not say how that was set up"
    remedy = (
        'Pass layout="flax" for ConvTranspose with its default transpose_kernel=False, or layout="tensorflow" for '
        "transpose_kernel=True. Either can be given by pattern."
    )
    return _fault(pair, cause, remedy)
