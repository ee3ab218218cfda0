"""all-MiniLM-L6-v2 from its ONNX export into plain Keras 3, with no rule. Downloads 90 MB; needs the `onnx` extra."""

import numpy as np
from minilm import MiniLM, tokenize

from sessinit import PortFrom

PATH = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def pretrained():
    tokens = tokenize(["A cat sleeps on the sofa.", "Interest rates rose again, for the third time this year."])
    inputs = {"input_ids": tokens, "attention_mask": tokens > 0, "token_type_ids": np.zeros_like(tokens)}
    model = MiniLM()
    PortFrom(PATH, inputs, tokens, strict=True).init(model).show()
    return model


if __name__ == "__main__":
    print(pretrained()(tokenize(["The kitten is napping on the couch."])).shape)
