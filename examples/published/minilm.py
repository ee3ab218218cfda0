"""all-MiniLM-L6-v2 sentence embeddings in plain Keras 3. Downloads 90 MB; needs `tokenizers`."""

import keras
import numpy as np
from keras import layers, ops
from tokenizers import Tokenizer

from sessinit import SmartInit

NAME = "sentence-transformers/all-MiniLM-L6-v2"
RENAME = {
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.self": "attention",
    r"attention\.output\.dense": "attention.out_proj",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"output\.LayerNorm": "output_norm",
    r"intermediate\.dense": "expand",
    r"output\.dense": "contract",
    "^LayerNorm": "norm",
}


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(12, 32)
        self.attention_norm = layers.LayerNormalization(epsilon=1e-12)
        self.expand, self.contract = layers.Dense(1536, activation="gelu"), layers.Dense(384)
        self.output_norm = layers.LayerNormalization(epsilon=1e-12)

    def call(self, x, visible):
        x = self.attention_norm(x + self.attention(x, x, attention_mask=visible[:, None, :]))
        return self.output_norm(x + self.contract(self.expand(x)))


class MiniLM(keras.Model):
    def __init__(self):
        super().__init__()
        self.word_embeddings = layers.Embedding(30522, 384)
        self.position_embeddings = layers.Embedding(512, 384)
        self.token_type_embeddings = layers.Embedding(2, 384)
        self.norm = layers.LayerNormalization(epsilon=1e-12)
        self.blocks = [Block() for _ in range(6)]

    def call(self, tokens):
        x = self.word_embeddings(tokens) + self.position_embeddings(ops.arange(ops.shape(tokens)[1]))
        x = self.norm(x + self.token_type_embeddings(ops.zeros_like(tokens)))
        for block in self.blocks:
            x = block(x, tokens > 0)
        return x


def pretrained():
    model = MiniLM()
    model(np.ones((1, 2), "int32"))
    SmartInit(f"hf://{NAME}", rename=RENAME, ignore=["pooler.*", "position_ids"], strict=True).init(model).show()
    return model


def tokenize(sentences):
    tokenizer = Tokenizer.from_pretrained(NAME)
    tokenizer.enable_padding()
    return np.array([encoding.ids for encoding in tokenizer.encode_batch(sentences)], "int32")


if __name__ == "__main__":
    sentences = [
        "A cat sleeps on the sofa.",
        "The kitten is napping on the couch.",
        "Interest rates rose again.",
    ]
    tokens = tokenize(sentences)
    pooled = (pretrained()(tokens).numpy() * (tokens > 0)[..., None]).sum(1)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    for sentence, similarity in zip(sentences, pooled @ pooled[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
