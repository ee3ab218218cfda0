"""The helpers that tensorpack keeps beside its strategies, built on the engine's parts."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sessinit.backends import frameworks
from sessinit.conventions.writers import LIKE_TORCH, THEANO, TORCH
from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.roles import bare
from sessinit.core.warnings import Warn
from sessinit.decoding import old_kernels
from sessinit.planning.fit import fit
from sessinit.report.render import warn
from sessinit.sources import files, writers
from sessinit.sources.locate import Location, locate
from sessinit.sources.python.in_memory import as_array
from sessinit.sources.python.named_arrays import NamedArrays
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed, Tensor, refusals_saying
from sessinit.sources.weights import open_weights, origin_of
from sessinit.strategies.restorers import DictRestore
from sessinit.transforms.torch_layout import is_matrix

_TRAINING_NAME = re.compile(
    r"/((Adam|Adadelta|RMSProp)(_1)?|Momentum|Adagrad|AccumGrad)$|(^|/)EMA/|^(AccumGrad|apply_gradients)"
)
_READ_THE_OTHERS = (
    "The other tensors can be read by name from open_weights(path), or loaded with SmartInit and ignore=."
)
_WRITE_THE_OTHERS = "`sessinit convert` with --ignore writes the other tensors."


class CheckpointReaderAdapter:
    """A TensorFlow checkpoint reader whose names all end in ":0", however they were stored.

    Args:
        reader: What `tf.train.load_checkpoint` returns.

    >>> save_checkpoint_vars({"w": [1.0]}, "model.ckpt")
    >>> CheckpointReaderAdapter(tf.train.load_checkpoint("model.ckpt")).has_tensor("w:0")
    True
    """

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        shapes = reader.get_variable_to_shape_map()
        self._stored = {bare(name) + ":0": name for name in shapes}
        self._shapes = {name: shapes[stored] for name, stored in self._stored.items()}

    def get_variable_to_shape_map(self) -> dict[str, Any]:
        return self._shapes

    def has_tensor(self, name: str) -> bool:
        return name in self._shapes

    def get_real_name(self, name: str) -> str:
        return self._stored.get(bare(name) + ":0", bare(name))

    def get_tensor(self, name: str) -> Any:
        return self._reader.get_tensor(self.get_real_name(name))


class MismatchLogger:
    """Gathers names that are in one place and not in another, and logs them as one warning.

    Args:
        exists: Where the names are.
        nonexists: Where they are not.

    >>> mismatch = MismatchLogger("graph", "checkpoint")
    >>> mismatch.add("fc/W:0")
    >>> mismatch.log()
    """

    def __init__(self, exists: str, nonexists: str) -> None:
        self._exists, self._nonexists = exists, nonexists
        self._names: list[str] = []

    def add(self, name: str) -> None:
        self._names.append(bare(name))

    def log(self) -> None:
        if self._names:
            warn(
                Warn.MISMATCH(exists=self._exists, nonexists=self._nonexists, names=", ".join(self._names)),
                in_session=True,
            )


class SessionUpdate:
    """Sets some of a session's variables by name.

    Args:
        sess: The session.
        vars_to_update: The variables that `update` may set.
        ignore_mismatch: Whether a value that cannot fit is skipped with a warning.

    >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    ...     w = tf.compat.v1.get_variable("w", ())
    ...     SessionUpdate(session, [w]).update({"w:0": 2.0})
    ...     float(session.run(w))
    2.0
    """

    def __init__(self, sess: Any, vars_to_update: Iterable[Any], ignore_mismatch: bool = False) -> None:
        self.sess, self.ignore_mismatch = sess, ignore_mismatch
        self.name_map = {variable.name: variable for variable in vars_to_update}

    @staticmethod
    def relaxed_value_for_var(value: object, var: Any, ignore_mismatch: bool = False) -> np.ndarray | None:
        """`value` in the variable's shape and dtype. If it does not fit: an error, or None with `ignore_mismatch`."""
        array, dtype, shape = as_array(value), var.dtype.base_dtype.name, tuple(var.shape.as_list())
        stored = str(dtypes.from_numpy(array.dtype))
        problem = fit(array.shape, stored, shape, dtype, False, False).problem
        if not problem and dtypes.first_misfit(array, dtype) is not None:
            problem = f"a value does not fit {dtype}"
        if not problem:
            return array.reshape(shape).astype(dtypes.to_numpy(dtype))
        if not ignore_mismatch:
            raise SessInitError(f"{var.name}: {problem}. Convert it, or pass ignore_mismatch=True.")
        warn(Warn.SKIPPED(what=f"{var.name}: {problem}"), in_session=True)
        return None

    def update(self, prms: Mapping[str, object]) -> None:
        """Assign all of `prms`, or none. Each name must be one of `vars_to_update`."""
        known = {bare(name): variable for name, variable in self.name_map.items()}
        if strangers := [name for name in prms if bare(name) not in known]:
            raise SessInitError(f"{', '.join(strangers)}: not among vars_to_update. Add them, or leave them out.")
        if prms:
            with self.sess.as_default():
                DictRestore(prms, self.ignore_mismatch).init({bare(name): known[bare(name)] for name in prms})


def is_training_name(name: str) -> bool:
    """Whether tensorpack takes a variable of this name for training state. A load goes by more than the name.

    Args:
        name: A variable's name, with or without ":0".

    >>> is_training_name("fc/W/Adam_1:0"), is_training_name("bn/mean/EMA")
    (True, False)
    """
    return bool(_TRAINING_NAME.search(bare(name)))


def get_savename_from_varname(
    varname: str, varname_prefix: str | None = None, savename_prefix: str | None = None
) -> str:
    """The name under which tensorpack stores a variable.

    Args:
        varname: The variable's name.
        varname_prefix: A scope to take off, if the name begins with it.
        savename_prefix: A scope to put on.

    >>> get_savename_from_varname("tower/fc/W:0", "tower", "net")
    'net/fc/W:0'
    """
    has_prefix = varname_prefix is not None and varname.startswith(varname_prefix)
    rest = varname[len(varname_prefix or "") + 1 :] if has_prefix else varname
    return rest if savename_prefix is None else f"{savename_prefix}/{rest}"


def get_checkpoint_path(path: files.PathLike) -> str:
    """The checkpoint or file that a path stands for.

    Args:
        path: A prefix, one of its files, a state file or a folder.

    >>> save_checkpoint_vars({"w": 1.0}, "run/model-5")
    >>> get_checkpoint_path("run")
    'run/model-5'
    """
    return locate(path).path


def get_all_checkpoints(dir: files.PathLike, prefix: str = "model") -> list[tuple[str, int]]:
    """The folder's `prefix-STEP.index` files, as (path, step) by ascending step.

    Args:
        dir: The folder.
        prefix: What their names begin with.

    >>> save_checkpoint_vars({"w": 1.0}, "run/model-5")
    >>> get_all_checkpoints("run")
    [('run/model-5.index', 5)]
    """
    folder = files.as_path(dir)
    matches = filter(
        None, (re.fullmatch(rf"{re.escape(prefix)}-([0-9]+)\.index", name) for name in files.names_in(folder))
    )
    return sorted(((files.join(folder, match[0]), int(match[1])) for match in matches), key=lambda pair: pair[1])


def load_checkpoint_vars(path: files.PathLike | Mapping[str, object]) -> dict[str, np.ndarray]:
    """Every value of any weight file, in memory. An npz's names lose their ":0", and still answer to it.

    Args:
        path: Anything that `open_weights` takes.

    >>> np.savez("model.npz", **{"w:0": np.ones(2)})
    >>> list(load_checkpoint_vars("model.npz"))
    ['w']
    """
    with open_weights(path) as weights, refusals_saying(_READ_THE_OTHERS):
        values = dict(weights)
        is_npz = isinstance(weights.origin, Location) and weights.origin.format == "npz"
    by_op_name = NamedArrays((bare(name), value) for name, value in values.items())
    return by_op_name if is_npz and len(by_op_name) == len(values) and list(by_op_name) != list(values) else values


def save_checkpoint_vars(dic: Mapping[str, object], path: files.PathLike) -> None:
    """Write values by name. In a checkpoint, Python numbers become float32 and int32.

    Args:
        dic: A mapping of names to arrays, tensors, lists or numbers.
        path: NAME.npz, NAME.safetensors, or else the prefix of a TensorFlow checkpoint.

    >>> save_checkpoint_vars({"step": 3}, "model.ckpt")
    >>> load_checkpoint_vars("model.ckpt")["step"].dtype.name
    'int32'
    """
    if not isinstance(dic, Mapping):
        raise SessInitError(f"save_checkpoint_vars needs a mapping of names to values, not {type(dic).__name__}.")
    with origin_of(dic).open() as source, refusals_saying(_WRITE_THE_OTHERS):
        _require_nothing_to_turn(source)
        tensors = dict(source.tensors)
        if writers.format_for(files.as_path(path)) == "checkpoint":
            tensors.update(
                {name: _in_32_bits(tensors[name]) for name, entry in source.entries.items() if entry.untyped}
            )
        _write(files.as_path(path), tensors, source.written_by)


def _require_nothing_to_turn(source: Source) -> None:
    """Values are written as they are stored, and no format can record a graph's operators or Theano's flip."""
    old_kernels.require_none_misread(source, source.weights())
    lost = []
    for entry in source.weights():
        lies_as_tensorflow_s = entry.operand is None or (entry.operand.axes == (1, 0) and not source.written_by)
        is_flipped = source.written_by == THEANO and len(entry.shape) > 2
        if is_flipped or (is_matrix(entry.shape) and not lies_as_tensorflow_s):
            lost.append(entry.label)
    if lost:
        way_out = "Use `sessinit convert`, which applies it. To write the values as stored, pass dict(weights)."
        raise file_error(source.path, f"only this file shows the layout of {some(lost, 3)}", way_out)


def _in_32_bits(tensor: Tensor) -> Tensor:
    """As TensorFlow takes Python's numbers. A Saver then restores them into ordinary variables."""
    narrow = {"float64": "float32", "int64": "int32"}.get(tensor.dtype)
    if narrow is None or dtypes.first_misfit(tensor.read(), narrow) is not None:
        return tensor
    return Computed(tensor.shape, narrow, tensor.read)


def _write(path: str, tensors: Mapping[str, Tensor], written_by: str = "") -> None:
    if writers.format_for(path) == "checkpoint":  # a Saver looks for op names
        by_op_name = {bare(name): tensor for name, tensor in tensors.items()}
        if len(by_op_name) < len(tensors):
            raise SessInitError('A name is given both with and without ":0". Keep one.')
        tensors = by_op_name
    writers.write(path, tensors, TORCH if written_by == LIKE_TORCH else written_by)


def dump_session_params(path: files.PathLike) -> None:
    """Write the default session's trainable and model variables.

    Args:
        path: As for `save_checkpoint_vars`; usually an .npz.

    >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    ...     session.run(tf.compat.v1.get_variable("w", ()).initializer)
    ...     dump_session_params("model.npz")
    >>> list(load_checkpoint_vars("model.npz"))
    ['w']
    """
    frameworks.require_installed("dump_session_params")
    from sessinit.backends.tensorflow import graphs

    session, variables = graphs.model_in_default_session()
    tensors = {
        variable.name: Computed(
            tuple(variable.shape.as_list()),
            variable.dtype.base_dtype.name,
            functools.partial(_fetch, session, variable),
        )
        for variable in variables
    }
    _write(files.as_path(path), tensors)


def _fetch(session: Any, variable: Any) -> np.ndarray:
    return as_array(session.run(variable))


load_chkpt_vars = load_checkpoint_vars
save_chkpt_vars = save_checkpoint_vars
