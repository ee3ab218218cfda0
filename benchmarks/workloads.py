"""What is timed. Each workload writes its file, builds its model, and loads it in two ways."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

Shapes = list[tuple[int, ...]]
LARGE: Shapes = [(1024, 1024)] * 256


def value(index: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(index).random(shape, np.float32)


def arrays(shapes: Shapes) -> dict[str, np.ndarray]:
    return {f"v{index}": value(index, shape) for index, shape in enumerate(shapes)}


class Eager:
    """A model whose variables hold touched memory, as after a real initialiser."""

    target: Any
    variables: list[Any]

    def prepare(self) -> None:
        import tensorflow as tf

        self._ones = {shape: tf.ones(shape) for shape in {tuple(variable.shape) for variable in self.variables}}
        self._plain = [variable if isinstance(variable, tf.Variable) else variable.value for variable in self.variables]
        self._updates = [(variable.handle, self._ones[tuple(variable.shape)]) for variable in self._plain]

    def first_update(self) -> float:
        """Adds to every variable in place, and returns what was added."""
        import tensorflow as tf

        for handle, ones in self._updates:
            tf.raw_ops.AssignAddVariableOp(resource=handle, value=ones)
        return 1.0

    def read(self, index: int) -> np.ndarray:
        return self._plain[index].numpy()


class Module(Eager):
    def __init__(self, shapes: Shapes) -> None:
        import tensorflow as tf

        self.target = tf.Module()
        self.variables = [tf.Variable(tf.fill(shape, 0.5)) for shape in shapes]
        for index, variable in enumerate(self.variables):
            setattr(self.target, f"v{index}", variable)


class Denses(Eager):
    def __init__(self, shapes: Shapes) -> None:
        import keras

        layers = [
            keras.layers.Dense(b, use_bias=False, kernel_initializer="ones", name=f"v{i}")
            for i, (_, b) in enumerate(shapes)
        ]
        self.target = keras.Sequential([keras.Input(shapes[0][:1]), *layers])
        self.variables = self.target.weights


class ResNet50(Eager):
    def __init__(self, shapes: Shapes) -> None:
        import keras

        self.target = keras.applications.ResNet50(weights=None)
        self.variables = self.target.weights


class Session:
    def __init__(self, shapes: Shapes) -> None:
        import tensorflow.compat.v1 as tf

        tf.disable_eager_execution()
        self.variables = [tf.get_variable(f"v{index}", shape) for index, shape in enumerate(shapes)]
        self.target = tf.Session().__enter__()
        self.target.run(tf.global_variables_initializer())

    def prepare(self) -> None:
        pass

    def first_update(self) -> float:
        return 0.0

    def read(self, index: int) -> np.ndarray:
        if not hasattr(self, "_values"):
            self._values = self.target.run(self.variables)
        return self._values[index]


def filled(model: Eager) -> Any:
    for index, variable in enumerate(model.variables):
        variable.assign(value(index, tuple(variable.shape)))
    return model.target


def write_object_checkpoint(work: "Workload", path: str) -> None:
    import tensorflow as tf

    tf.train.Checkpoint(model=filled(work.model(work.shapes))).write(path)


def write_keras(work: "Workload", path: str) -> None:
    filled(work.model(work.shapes)).save_weights(path)


def write_named_checkpoint(work: "Workload", path: str) -> None:
    import tensorflow as tf

    stored = arrays(work.shapes)
    tf.raw_ops.SaveV2(
        prefix=path,
        tensor_names=list(stored),
        shape_and_slices=[""] * len(stored),
        tensors=list(stored.values()),
    )


def write_safetensors(work: "Workload", path: str) -> None:
    from safetensors.numpy import save_file

    save_file(arrays(work.shapes), path)


def write_npz(work: "Workload", path: str) -> None:
    np.savez(path, **arrays(work.shapes))


def write_torch(work: "Workload", path: str) -> None:
    import torch

    torch.save(
        {f"{name}.weight": torch.from_numpy(array.T.copy()) for name, array in arrays(work.shapes).items()},
        path,
    )


# Each peer does its imports, and returns the call to time.


def checkpoint_read() -> Callable:
    import tensorflow as tf

    return lambda model, path: tf.train.Checkpoint(model=model.target).read(path)


def safe_open_and_assign() -> Callable:
    from safetensors import safe_open

    def load(model: Module, path: str) -> None:
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118
                getattr(model.target, name).assign(file.get_tensor(name))

    return load


def load_weights() -> Callable:
    return lambda model, path: model.target.load_weights(path)


def tensorpack() -> Callable:
    from tensorpack.tfutils.sessinit import SmartInit

    return lambda model, path: SmartInit(path).init(model.target)


def torch_load_and_assign() -> Callable:
    import torch

    def load(model: Denses, path: str) -> None:
        stored = torch.load(path, mmap=True)
        for layer in model.target.layers:
            layer.kernel.assign(stored[f"{layer.name}.weight"].T.contiguous().numpy())

    return load


def ours() -> Callable:
    import sessinit.loading.immediate  # noqa: F401  (otherwise imported at the first load)
    from sessinit import SmartInit

    return lambda model, path: SmartInit(path, strict=True).init(model.target)


@dataclass
class Workload:
    title: str
    beside: str
    file: str
    shapes: Shapes
    model: Callable[[Shapes], Any]
    write: Callable[["Workload", str], None]
    peer: Callable[[], Callable]
    cold: bool = False

    def data_files(self, folder: str) -> list[str]:
        return [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(self.file)]


_object = partial(
    Workload, model=Module, write=write_object_checkpoint, peer=checkpoint_read, beside="`Checkpoint.read`"
)
_keras = partial(Workload, write=write_keras, peer=load_weights, beside="`load_weights`")
_session = partial(Workload, model=Session, peer=tensorpack, beside="tensorpack")

WORKLOADS = {
    "object": _object("1 GiB object checkpoint, `tf.Module`", file="object", shapes=LARGE),
    "safetensors": Workload(
        "1 GiB safetensors, `tf.Module`",
        "`safe_open`, `assign`",
        "m.safetensors",
        LARGE,
        Module,
        write_safetensors,
        safe_open_and_assign,
    ),
    "keras": _keras("1 GiB `.weights.h5`, Keras 3", file="m.weights.h5", shapes=LARGE, model=Denses),
    "session": _session("1 GiB checkpoint, session", file="named", shapes=LARGE, write=write_named_checkpoint),
    "npz": _session("1 GiB npz, session", file="m.npz", shapes=LARGE, write=write_npz),
    "small": _object("5,000 x 4 KiB object checkpoint", file="small", shapes=[(32, 32)] * 5000),
    "small-session": _session(
        "2,000 x 4 KiB, session", file="few", shapes=[(32, 32)] * 2000, write=write_named_checkpoint
    ),
    "one": _object("one 1 GiB tensor", file="one", shapes=[(16384, 16384)]),
    "resnet50": _keras("ResNet50 `.weights.h5`, Keras 3", file="resnet.weights.h5", shapes=[], model=ResNet50),
    "torch": Workload(
        "1 GiB `.pt`, transposed into Keras 3",
        "`torch.load(mmap=True)`, `assign`",
        "m.pt",
        LARGE,
        Denses,
        write_torch,
        torch_load_and_assign,
    ),
    "cold": _object("1 GiB object checkpoint, cold cache", file="object", shapes=LARGE, cold=True),
}
