"""A port from each kind of original that carries its graph. It needs torch and the `onnx` extra, and no download.

    python benchmarks/ports.py

Every original is a ResNet-18 with random weights, and the model is its twin in Keras. The error is measured on another
input than the example, against the original's own runtime. The script fails if it is above 1e-4, or if a port takes
longer than ten times both forward passes plus 20 s.
"""

import contextlib
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
import torch

from sessinit import PortFrom

v1, layers, rng = tf.compat.v1, keras.layers, np.random.default_rng(0)
SHAPE, CLASSES, EPSILON = (2, 64, 64, 3), 10, 1e-5
Original = tuple[str, object, Callable[[np.ndarray], Any]]  # its kind, what PortFrom takes, and a forward pass


def resnet(x: Any, unit: Callable[[Any, int, int, int], Any], relu: Callable[[Any], Any]) -> Any:
    """`unit`: a convolution with its batch norm, by its filters, size and stride. It pads both sides alike."""
    x = relu(unit(x, 64, 7, 4))
    for filters, block in itertools.product((64, 128, 256, 512), range(2)):
        stride = 2 if filters > 64 and not block else 1
        y = unit(relu(unit(x, filters, 3, stride)), filters, 3, 1)
        x = relu(y + (unit(x, filters, 1, stride) if stride > 1 else x))
    return x


def random(*shape: int) -> np.ndarray:
    """A kernel that keeps the size of its input, or a positive vector."""
    values = rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1])) if shape[1:] else rng.uniform(0.3, 0.6, shape)
    return values.astype("float32")


def twin() -> keras.Model:
    def unit(x: Any, filters: int, size: int, stride: int) -> Any:
        x = layers.Conv2D(filters, size, stride, use_bias=False)(layers.ZeroPadding2D(size // 2)(x))
        return layers.BatchNormalization(epsilon=EPSILON)(x)

    images = keras.Input(SHAPE[1:])
    features = layers.GlobalAveragePooling2D()(resnet(images, unit, keras.ops.relu))
    return keras.Model(images, layers.Dense(CLASSES)(features))


def of_tensorflow_1(folder: Path) -> Iterator[Original]:
    values: dict[Any, np.ndarray] = {}

    def variable(*shape: int) -> Any:
        made = v1.Variable(tf.zeros(shape), use_resource=False)
        values[made.initial_value] = random(*shape)
        return made

    def unit(x: Any, filters: int, size: int, stride: int) -> Any:
        padding = [[0, 0], [size // 2] * 2, [size // 2] * 2, [0, 0]]
        x = tf.nn.conv2d(tf.pad(x, padding), variable(size, size, x.shape[-1], filters), stride, "VALID")
        return v1.nn.fused_batch_norm(x, *(variable(filters) for _ in range(4)), EPSILON, is_training=False)[0]

    with tf.Graph().as_default():
        images, session = v1.placeholder("float32", SHAPE), v1.Session()
        features = tf.reduce_mean(resnet(images, unit, tf.nn.relu), (1, 2))
        logits = tf.add(features @ variable(512, CLASSES), variable(CLASSES), "logits")
        session.run(v1.global_variables_initializer(), values)
        checkpoint = v1.train.Saver().save(session, str(folder / "model"))
    frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["logits"])
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    originals = {"Checkpoint with its `.meta`": checkpoint, "Frozen graph": folder / "frozen.pb", "Session": session}
    with contextlib.closing(session):
        for kind, original in originals.items():
            yield kind, original, lambda x: session.run(logits, {images: x})


def of_keras(folder: Path) -> Iterator[Original]:
    model, path = twin(), str(folder / "saved")
    model.set_weights([random(*weight.shape) for weight in model.weights])
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(path)
    loaded = tf.saved_model.load(path)
    yield "SavedModel", path, loaded.serve
    yield "Loaded SavedModel", loaded, loaded.serve


class TorchNet(torch.nn.Module):
    """Its first call makes its layers."""

    def __init__(self) -> None:
        super().__init__()
        self.units, self.head = torch.nn.ModuleList(), torch.nn.Linear(512, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        numbers = itertools.count()

        def unit(x: torch.Tensor, filters: int, size: int, stride: int) -> torch.Tensor:
            if (number := next(numbers)) == len(self.units):
                convolution = torch.nn.Conv2d(x.shape[1], filters, size, stride, size // 2, bias=False)
                self.units.append(torch.nn.Sequential(convolution, torch.nn.BatchNorm2d(filters, EPSILON)))
            return self.units[number](x)

        return self.head(resnet(images.permute(0, 3, 1, 2), unit, torch.relu).mean((2, 3)))


def of_torch(folder: Path) -> Iterator[Original]:
    module, path, images = TorchNet(), str(folder / "model.onnx"), torch.rand(SHAPE)
    module(images)  # in training mode, so that its norms get statistics of their own
    torch.onnx.export(module.eval(), (images,), path, dynamo=False, input_names=["images"])
    session = onnxruntime.InferenceSession(path)
    yield "ONNX, with folded norms", path, lambda x: session.run(None, {"images": x})[0]


def timed(function: Callable[..., Any], *arguments: object) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main() -> None:
    example, other = rng.random((2, *SHAPE), "float32")
    rows, failed = ["| Original | Variables | Error | Both forward passes | Port |", "|---|---|---|---|---|"], []
    with tempfile.TemporaryDirectory() as folder:
        originals = (each for make in (of_tensorflow_1, of_keras, of_torch) for each in make(Path(folder)))
        for kind, original, run in originals:
            model = twin()
            report, seconds = timed(PortFrom(original, example, strict=True).init, model)
            run(example)  # its first pass prepares its graph
            (theirs, their_time), (ours, our_time) = timed(run, other), timed(model, other)
            error, passes = float(np.abs(ours - theirs).max() / np.abs(theirs).max()), their_time + our_time
            rows.append(f"| {kind} | {len(report.loaded)} | {error:.0e} | {passes:.2f} s | {seconds:.1f} s |")
            if not (error <= 1e-4 and seconds < 10 * passes + 20):
                failed.append(kind)
    print("\n".join(rows))
    if failed:
        raise SystemExit(f"Too slow or too far off: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
