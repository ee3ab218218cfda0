"""sessinit in tensorpack's trainer and predictor. Only the import of SmartInit differs."""

import importlib.util
import os
import tempfile

if importlib.util.find_spec("tf_keras"):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tensorpack's layers need Keras 2

import numpy as np
import tensorflow.compat.v1 as tf
import tensorpack as tp

from sessinit import SmartInit

tf.disable_eager_execution()


class Model(tp.ModelDesc):
    def inputs(self):
        return [tf.TensorSpec((None, 3), tf.float32, "x")]

    def build_graph(self, x):
        return tf.reduce_sum(tf.identity(tp.FullyConnected("fc", x, 2), name="y"))

    def optimizer(self):
        return tf.train.GradientDescentOptimizer(0.1)


rng = np.random.default_rng(0)
x, kernel, bias = (rng.normal(size=shape).astype("float32") for shape in ((1, 3), (3, 2), 2))
with tempfile.TemporaryDirectory() as folder:
    np.savez(f"{folder}/pretrained.npz", **{"fc/W": kernel, "fc/b": bias})
    config = tp.TrainConfig(
        model=Model(),
        dataflow=tp.DataFromList([[x]], shuffle=False),
        callbacks=[tp.ModelSaver(checkpoint_dir=f"{folder}/run")],
        session_init=SmartInit(f"{folder}/pretrained.npz"),
        max_epoch=1,
    )
    with tf.Graph().as_default():
        tp.launch_train_with_config(config, tp.SimpleTrainer())
    predict = tp.OfflinePredictor(
        tp.PredictConfig(model=Model(), session_init=SmartInit(f"{folder}/run"), input_names=["x"], output_names=["y"])
    )

np.testing.assert_allclose(predict(x)[0], x @ (kernel - 0.1 * x.T) + bias - 0.1, rtol=1e-5)
print("The prediction is that of the pretrained weights after one step.")
