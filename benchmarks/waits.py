"""Building and loading, loading over a network, and restoring on creation, each beside its peer.

Each figure is the median of five alternating runs in fresh processes. Arguments name the cases to run.
The cases of GPT-2 and of presets need keras-hub, and are left out without it.
"""

import importlib.util
import json
import os
import shutil
import sys
import tempfile
import urllib.request
import zlib
from functools import partial

import numpy as np
from measure import measured
from run import in_fresh_process, medians
from workloads import Module, arrays, ours

from sessinit import SmartInit, save_checkpoint_vars


def gpt2(side: str, folder: str) -> dict:
    from keras_hub.models import GPT2Backbone

    path, make_model = f"{folder}/gpt2.weights.h5", partial(GPT2Backbone, 50257, 12, 12, 768, 3072)
    if side == "write":
        (model := make_model()).save_weights(path)
        np.save(f"{folder}/sums.npy", [value.sum() for value in model.get_weights()])
        return {}
    ours()  # for its imports
    with measured() as result:
        if side == "ours":
            model, _ = SmartInit(path, strict=True).build(make_model)
        else:
            (model := make_model()).load_weights(path)
    assert np.array_equal([value.sum() for value in model.get_weights()], np.load(f"{folder}/sums.npy"))
    return result


def preset(large: bool, cold: bool, side: str, folder: str) -> dict:
    """A preset folder into a task that is ready to run: GPT-2 small, or a bfloat16 Llama of 1.1 billion parameters."""
    from keras_hub import models

    if large:
        task, options = models.LlamaCausalLM, {"dtype": "bfloat16"}
        make_backbone = partial(models.LlamaBackbone, 32000, 22, 32, 2048, 5632, 4, **options)
    else:
        task, options = models.GPT2CausalLM, {}
        make_backbone = partial(models.GPT2Backbone, 50257, 12, 12, 768, 3072)

    def make_model():
        return task(make_backbone(), preprocessor=None)

    def checksums(model) -> list[int]:
        return [zlib.crc32(weight.numpy().view(np.uint8)) for weight in model.weights]

    if side == "write":
        (model := make_model()).save_to_preset(f"{folder}/preset")
        np.save(f"{folder}/sums.npy", checksums(model))
        return {}
    ours()
    if cold:
        with open(f"{folder}/preset/model.weights.h5", "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with measured() as result:
        if side == "ours":
            model, _ = SmartInit(f"{folder}/preset", strict=True).build(make_model)
        else:
            model = task.from_preset(f"{folder}/preset", **options)
    assert checksums(model) == np.load(f"{folder}/sums.npy").tolist()
    return {**result, "model_mib": sum(weight.numpy().nbytes for weight in model.weights) / 2**20}


def remote(name: str, side: str, folder: str) -> dict:
    """256 MiB from a server on loopback, with 20 ms a request and 25 MB/s a connection."""
    from sessinit.tests.servers import serving

    shapes = [(1024, 1024)] * 64
    if side == "write":
        save_checkpoint_vars(arrays(shapes), f"{folder}/{name}")
        return {}
    import sessinit.sources.remote.web  # noqa: F401  (imports are not timed)

    model, load = Module(shapes), ours()
    with serving(folder) as server, tempfile.TemporaryDirectory() as local:
        server.latency, server.bytes_a_second = 0.02, 25e6
        with measured() as result:
            for file in os.listdir(folder) if side == "peer" else ():
                with urllib.request.urlopen(f"{server.url}/{file}") as stream, open(f"{local}/{file}", "wb") as copy:
                    shutil.copyfileobj(stream, copy)
            load(model, f"{server.url if side == 'ours' else local}/{name}")
    assert all(map(np.array_equal, model.variables, arrays(shapes).values()))
    return {**result, "bytes_over_needed": sum(server.sent) / (256 << 20)}


def on_creation(count: int, side: str, folder: str) -> dict:
    import tensorflow as tf
    import tf_keras

    class Deep(tf_keras.Model):
        def __init__(self, count: int) -> None:
            super().__init__()
            self.stack = [tf_keras.layers.Dense(4, "tanh") for _ in range(count)]

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    ours()
    Deep(1)(x := tf.ones((1, 4)))
    model = Deep(count)
    if side == "write":
        np.save(f"{folder}/output.npy", model(x))
        tf.train.Checkpoint(model=model).write(f"{folder}/m")
        return {}
    with measured() as result:
        if side == "ours":
            with SmartInit(f"{folder}/m", strict=True).deferred(model):
                output = model(x)
        else:
            tf.train.Checkpoint(model=model).read(f"{folder}/m")
            output = model(x)
    assert np.array_equal(output, np.load(f"{folder}/output.npy"))
    return result


WITH_KERAS_HUB = {
    "gpt2": gpt2,
    "preset-gpt2": partial(preset, False, False),
    "preset-gpt2-cold": partial(preset, False, True),
    "preset-llama": partial(preset, True, False),
    "preset-llama-cold": partial(preset, True, True),
}
CASES = {
    **(WITH_KERAS_HUB if importlib.util.find_spec("keras_hub") else {}),
    **{f"remote-{name}": partial(remote, f"m.{name}") for name in ("safetensors", "npz", "ckpt")},
    **{f"deferred-{count}": partial(on_creation, count) for count in (200, 2000)},
}

if __name__ == "__main__":
    if sys.argv[2:3] in (["write"], ["ours"], ["peer"]):
        print(json.dumps(CASES[sys.argv[1]](*sys.argv[2:])))
        sys.exit()
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            in_fresh_process("waits.py", case, "write", scratch)
            runs = [[in_fresh_process("waits.py", case, side, scratch) for side in ("ours", "peer")] for _ in range(5)]
        for side, results in zip(("sessinit", "peer"), zip(*runs, strict=True), strict=True):
            print(f"{case}, {side}:", ", ".join(f"{k} {v:,.3f}" for k, v in medians(results).items()), flush=True)
