"""One of two mirrored workers. Prints what happened in each situation, as JSON."""

import json
import sys

import numpy as np
import tensorflow as tf

from sessinit import SessInitError, SmartInit

strategy = tf.distribute.MultiWorkerMirroredStrategy()
second = strategy.cluster_resolver.task_id == 1
good, damaged = sys.argv[1:]
with strategy.scope():
    total = tf.Variable(
        np.int64(0),  # a GPU cannot all-reduce an int32
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
        trainable=False,
    )
    model = {"w": tf.Variable(tf.zeros(3)), "total": total}

outcomes = []
for source in (damaged, good + "-absent", {"w": np.ones(3, "f4"), "total": 7}, good):
    try:
        SmartInit(source if second else good).init(model)
        error = ""
    except SessInitError as caught:
        error = str(caught)
    outcomes.append({"error": error, "w": model["w"].numpy().tolist(), "total": int(total.read_value())})
print(json.dumps(outcomes))
