"""Pick the best of a torch_geometric run's files, and load it into a TensorFlow GCN."""

import os
import tempfile

import keras
import numpy as np
import tensorflow as tf
import torch
from torch_geometric.nn import GCNConv

from sessinit import SmartInit, best_checkpoint


class TorchGCN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = GCNConv(8, 8), GCNConv(8, 3)

    def forward(self, x, edges):
        return self.conv2(self.conv1(x, edges).relu(), edges)


class GraphConv(tf.Module):
    def __init__(self, units):
        self.lin = keras.layers.Dense(units, use_bias=False)
        self.bias = tf.Variable(tf.zeros(units))

    def __call__(self, x, adjacency):
        return adjacency @ self.lin(x) + self.bias


class GCN(tf.Module):
    def __init__(self):
        self.conv1, self.conv2 = GraphConv(8), GraphConv(3)

    def __call__(self, x, adjacency):
        return self.conv2(tf.nn.relu(self.conv1(x, adjacency)), adjacency)


torch.manual_seed(0)
rng = np.random.default_rng(0)
labels = rng.integers(3, size=90)
features = (np.eye(3, 8)[labels] + rng.normal(size=(90, 8))).astype("float32")
linked = np.triu(rng.random((90, 90)) < np.where(labels == labels[:, None], 0.15, 0.02), 1)
linked |= linked.T
graph = torch.from_numpy(features), torch.from_numpy(np.array(np.nonzero(linked)))
scale = (linked.sum(1) + 1) ** -0.5
adjacency = tf.constant((linked + np.eye(90)) * scale * scale[:, None], tf.float32)

with tempfile.TemporaryDirectory() as folder:
    original = TorchGCN()
    optimizer = torch.optim.Adam(original.parameters(), 0.02)
    for epoch in range(1, 13):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(original(*graph), torch.from_numpy(labels)).backward()
        optimizer.step()
        accuracy = (original(*graph).argmax(1).numpy() == labels).mean()
        torch.save(original.state_dict(), f"{folder}/GCN_{epoch}_{accuracy:.4f}.pt")

    best, model = best_checkpoint(folder, "GCN_{epoch}_{acc}.pt", by="acc"), GCN()
    with SmartInit(best, strict=True).deferred(model) as report:
        logits = model(features, adjacency)
    original.load_state_dict(torch.load(best))

report.show()
np.testing.assert_allclose(logits, original(*graph).detach(), atol=1e-5)
print(f"{os.path.basename(best)} gives the same logits in TensorFlow.")
