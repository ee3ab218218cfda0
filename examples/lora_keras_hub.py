"""Fine-tune a small KerasHub classifier with LoRA and a new head, from a preset that this script makes.

It needs keras-hub. The preset's task is to tell a text's first token, and the new one whether that token is even.
"""

import tempfile

import keras
import numpy as np
from keras_hub.models import BertBackbone, BertTextClassifier

from sessinit import SmartInit

WORDS = 8


def classifier(classes, lora_rank=None):
    backbone = BertBackbone(WORDS, 1, 2, 16, 32, dropout=0, max_sequence_length=4)
    if lora_rank:
        backbone.enable_lora(lora_rank)
    model = BertTextClassifier(backbone, classes, preprocessor=None, dropout=0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"], jit_compile=False)
    return model


keras.utils.set_random_seed(0)
ids = np.random.randint(WORDS, size=(512, 4))
x = {"token_ids": ids, "segment_ids": np.zeros_like(ids), "padding_mask": np.ones_like(ids)}

with tempfile.TemporaryDirectory() as folder:
    preset = f"{folder}/preset"
    pretrained = classifier(WORDS)
    pretrained.fit(x, ids[:, 0], epochs=3, verbose=0)
    pretrained.save_to_preset(preset)

    # The factors keep their initial values, so they can learn.
    model = classifier(2, lora_rank=2)
    SmartInit(preset, ignore="logits").init(model).show()
    accuracy = model.fit(x, ids[:, 0] % 2, epochs=10, verbose=0).history["accuracy"]
    print(f"accuracy: {accuracy[0]:.2f} in the first epoch, {accuracy[-1]:.2f} in the last")

    # A plain model gets the weights with the factors merged in.
    served = classifier(2)
    SmartInit(model, strict=True).init(served)
    assert accuracy[-1] > 0.95
    np.testing.assert_allclose(served(x), model(x), atol=1e-4)
    print("The merged model computes what the tuned one does.")
