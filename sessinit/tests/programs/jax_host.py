"""One of two JAX processes on loopback, which hold a sharded model together: jax_host.py FOLDER PORT INDEX"""

import os
import pathlib
import sys

os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
sys.modules["tensorflow"] = None

import jax  # noqa: E402

folder, port, index = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address)

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

from sessinit import AutoResume, SessInitError, SmartInit, export  # noqa: E402

keras.utils.set_random_seed(0)
mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], keras.distribution.list_devices())
layouts = keras.distribution.LayoutMap(mesh)
layouts[".*fc/kernel"] = (None, "model")
keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch"))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, name="fc")])
kernel, bias = np.arange(12, dtype="f4").reshape(3, 4), np.arange(4, dtype="f4")
good = {"fc/kernel": kernel, "fc/bias": bias}
np.savez(folder / f"{index}.npz", **good)
sharding = model.weights[0].value.sharding

SmartInit(folder / f"{index}.npz", strict=True).init(model)
with pytest.raises(SessInitError, match="fc/bias" if index else "another worker could not load"):
    SmartInit({"fc/kernel": kernel + 1, "fc/bias": np.ones(4 + index, "f4")}).init(model)
with pytest.raises(SessInitError, match="different weights"):
    SmartInit({"fc/kernel": kernel + 1 + index}).init(model)
twins = {name: keras.Variable(np.zeros(4, "f4")) for name in "ab"}
for swapped in ({"ab"[index]: bias, "ba"[index]: -bias}, {"ab"[index]: bias}):
    with pytest.raises(SessInitError, match="different weights"):
        SmartInit(swapped).init(twins)
assert model.weights[0].value.sharding == sharding
np.testing.assert_array_equal(model.weights[0].value.addressable_data(0), kernel[:, 2 * index : 2 * index + 2])
np.testing.assert_array_equal(model.weights[1].value.addressable_data(0), bias)

model.compile("sgd", "mse")
for save in (lambda: export(model, folder / "out.npz"), lambda: AutoResume(folder / "run").fit(model, kernel.T, bias)):
    with pytest.raises(SessInitError, match=r"fc/kernel.*each process holds only a part"):
        save()
assert not (folder / "out.npz").exists()
