"""AutoResume.fit on JAX or PyTorch, where a batch hook shares a generator with data that remembers every draw."""

import sys

sys.modules["tensorflow"] = None

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

from sessinit import AutoResume, SessInitError  # noqa: E402
from sessinit.resuming.exact import batch_draws  # noqa: E402

X, Y = np.random.default_rng(0).normal(size=(2, 16, 4)).astype("f4")
TORCH = sys.modules.get("torch") if keras.backend.backend() == "torch" else None


def draw():
    return np.random.rand() + (float(TORCH.rand(1)) if TORCH else 0)


class Drifting(keras.utils.PyDataset):
    offset = 0.0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.offset += draw() / 50
        return X[None, index] + np.float32(self.offset), Y[None, index]


def train(fit, dies_at=None):
    def hook(batch, logs):
        draws.append(draw())
        if len(draws) == dies_at:
            raise InterruptedError

    keras.utils.set_random_seed(1)
    model, draws = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), []
    model.compile("sgd", "mse")
    fit(model, Drifting(), epochs=3, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=hook)])
    return model.get_weights()[0]


def resumed(folder):
    with pytest.raises(InterruptedError):
        train(AutoResume(folder, save_every=14).fit, 30)
    return train(AutoResume(folder).fit)


np.testing.assert_array_equal(resumed(sys.argv[1] + "/exact"), train(keras.Model.fit))
batch_draws._KEPT_IF_REMEMBERED = 8
with pytest.raises(SessInitError, match="in turn with a batch hook"):
    resumed(sys.argv[1] + "/lost")
