"""Loads a table into five shards on parameter servers, and saves what they then hold."""

import json
import sys

import numpy as np
import tensorflow as tf

from sessinit import SmartInit

cluster, output, *sources = sys.argv[1:]
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
    tf.train.ClusterSpec(json.loads(cluster)), rpc_layer="grpc"
)
strategy = tf.distribute.ParameterServerStrategy(
    resolver, tf.distribute.experimental.partitioners.FixedShardsPartitioner(5)
)
with strategy.scope():
    model = tf.Module()
    model.table = tf.Variable(np.zeros((1001, 22_000), "f4"))
results = []
for source in sources:
    report = SmartInit(source, strict=True).plan(model)
    if report.ok:
        SmartInit(source, strict=True).init(model)
    results.append(np.concatenate([shard.numpy() for shard in model.table.variables]))
np.save(output, results)
print(json.dumps([shard.device for shard in model.table.variables]))
