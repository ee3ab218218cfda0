"""distilgpt2 in plain Keras 3, continuing a prompt. Downloads 350 MB; needs `tokenizers`."""

import keras
import numpy as np
from keras import layers, ops
from tokenizers import Tokenizer

from sessinit import SmartInit, transforms

NAME = "distilbert/distilgpt2"


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = (
            layers.LayerNormalization(epsilon=1e-5),
            layers.LayerNormalization(epsilon=1e-5),
        )
        self.attn = layers.MultiHeadAttention(12, 64)
        self.c_fc, self.c_proj = layers.Dense(3072), layers.Dense(768)

    def call(self, x):
        normed = self.ln_1(x)
        x = x + self.attn(normed, normed, use_causal_mask=True)
        return x + self.c_proj(ops.gelu(self.c_fc(self.ln_2(x)), approximate=True))


class GPT2(keras.Model):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = layers.Embedding(50257, 768), layers.Embedding(1024, 768)
        self.h = [Block() for _ in range(6)]
        self.ln_f = layers.LayerNormalization(epsilon=1e-5)

    def call(self, tokens):
        x = self.wte(tokens) + self.wpe(ops.arange(ops.shape(tokens)[1]))
        for block in self.h:
            x = block(x)
        return ops.einsum("btd,vd->btv", self.ln_f(x), self.wte.embeddings)


def pretrained():
    model = GPT2()
    model(np.ones((1, 2), "int32"))
    init = SmartInit(
        f"hf://{NAME}",
        rename={r"^transformer\.": "", r"mlp\.": "", r"attn\.c_proj": "attn.out_proj"},
        layout={"h/*/kernel": "tensorflow"},  # GPT-2's Conv1D is already (in, out)
        transform={
            "*.c_attn.*": transforms.split("*.query.*", "*.key.*", "*.value.*", axis=-1),
            "h/*/attn/*/kernel": transforms.reshape(),  # into heads
        },
        ignore="*.attn.bias",  # a causal mask, not a weight
        strict=True,
    )
    init.init(model).show()
    return model


def continued(model, prompt, count=12):
    tokenizer = Tokenizer.from_pretrained(NAME)
    tokens = tokenizer.encode(prompt).ids
    for _ in range(count):
        tokens.append(int(np.argmax(model(np.array([tokens], "int32"))[0, -1])))
    return tokenizer.decode(tokens)


if __name__ == "__main__":
    print(continued(pretrained(), "The best way to learn a new language is"))
