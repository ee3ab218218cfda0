"""Five published models into their KerasHub backbones, with no rule, and one port that must be refused.

It downloads about 1.2 GB. It needs torch, transformers, huggingface_hub and keras-hub 0.32, which needs Keras 3.15.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import torch
import transformers
from keras_hub import models

from sessinit import PortFrom, SessInitError, SmartInit, compare

rng = np.random.default_rng(0)
TOKENS, MASK = rng.integers(5, 40000, (1, 12)), np.ones((1, 12), "int32")
IMAGE = rng.normal(size=(1, 3, 224, 224)).astype("float32")
SPECTROGRAM = rng.normal(size=(1, 80, 3000)).astype("float32")


class Job(NamedTuple):
    make_model: object
    inputs: dict
    model_inputs: object


def resnet():
    return models.ResNetBackbone([64], [7], [64, 128, 256, 512], [3, 4, 6, 3], [1, 2, 2, 2], "bottleneck_block")


def smol_lm():
    return models.LlamaBackbone(
        49152, 30, 9, 576, 1536, 3, rope_max_wavelength=100000, layer_norm_epsilon=1e-5, tie_word_embeddings=True
    )


TEXT = {"input_ids": TOKENS}, {"token_ids": TOKENS, "padding_mask": MASK}
PICTURE = {"pixel_values": IMAGE}, IMAGE.transpose(0, 2, 3, 1)
JOBS = {
    "distilbert/distilgpt2": Job(lambda: models.GPT2Backbone(50257, 6, 12, 768, 3072), *TEXT),
    "google/vit-base-patch16-224": Job(
        lambda: models.ViTBackbone((224, 224, 3), 16, 12, 12, 768, 3072, layer_norm_epsilon=1e-12), *PICTURE
    ),
    "openai/whisper-tiny": Job(
        lambda: models.WhisperBackbone(51865, 4, 6, 384, 1536),
        {"input_features": SPECTROGRAM, "decoder_input_ids": TOKENS},
        {"encoder_features": SPECTROGRAM.transpose(0, 2, 1), "decoder_token_ids": TOKENS, "decoder_padding_mask": MASK},
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Job(smol_lm, *TEXT),
    "microsoft/resnet-50": Job(resnet, *PICTURE),
}


def original_of(name):
    return transformers.AutoModel.from_pretrained(name, attn_implementation="eager")


def seconds(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def port(name):
    """Port, replay the mapping from the published file into a second model, and return a row of the table."""
    job, original = JOBS[name], original_of(name)
    model = job.make_model()

    def both_forward():
        with torch.no_grad():
            original(**{key: torch.tensor(value) for key, value in job.inputs.items()})
        model(job.model_inputs)

    both_forward()
    forward, _ = seconds(both_forward)
    taken, report = seconds(lambda: PortFrom(original, job.inputs, job.model_inputs).init(model))
    with tempfile.TemporaryDirectory() as folder:
        report.mapping.save(Path(folder, "mapping.json"))
        second = job.make_model()
        SmartInit(f"hf://{name}", mapping=Path(folder, "mapping.json"), strict=True).init(second)
    comparison = compare(original, second, job.inputs, job.model_inputs)
    assert comparison.ok, comparison
    return f"| {name} | {len(report.loaded)} | {comparison.error:.0e} | {forward:.1f} s | {taken:.1f} s |"


def refusal():
    """Keras's ResNet-50 strides in each stage's first convolution, and Microsoft's in its second."""
    model = keras.applications.ResNet50(weights=None, include_top=False, input_shape=(224, 224, 3))
    try:
        PortFrom(original_of("microsoft/resnet-50"), IMAGE).init(model)
    except SessInitError as error:
        return error.comparison
    raise AssertionError("The port should have been refused.")


if __name__ == "__main__":
    print("| Model | Variables | Error | Both forward passes | Port |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or JOBS:
        print(port(name), flush=True)
    print(refusal())
