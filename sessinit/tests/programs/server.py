"""A cluster task that serves for some seconds: server.py CLUSTER JOB INDEX SECONDS."""

import json
import os
import sys
import time

import tensorflow as tf

cluster, job, index, seconds = sys.argv[1:]
server = tf.distribute.Server(json.loads(cluster), job, int(index), protocol="grpc")
time.sleep(float(seconds))
os._exit(0)
