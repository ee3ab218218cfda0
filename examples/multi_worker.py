"""Two mirrored workers on this machine load one file. Every worker makes the same call."""

import json
import os
import socket
import subprocess
import sys
import tempfile

import numpy as np

from sessinit import SmartInit


def work(path):
    import keras
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")])
    SmartInit(path, strict=True).init(model)
    print(model.get_weights()[0].tolist())


def launch():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"localhost:{server.getsockname()[1]}" for server in (first, second)]}
    kernel = np.arange(6, dtype="float32").reshape(3, 2)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/weights.npz", **{"fc/kernel": kernel, "fc/bias": np.ones(2, "float32")})
        workers = [
            subprocess.Popen(
                [sys.executable, __file__, f"{folder}/weights.npz"],
                env={
                    **os.environ,
                    "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
                },
                stdout=subprocess.PIPE,
            )
            for index in range(2)
        ]
        try:
            kernels = [json.loads(worker.communicate(timeout=180)[0]) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
    np.testing.assert_array_equal(kernels, [kernel, kernel])
    print("Both workers hold the file's weights.")


if __name__ == "__main__":
    work(sys.argv[1]) if sys.argv[1:] else launch()
