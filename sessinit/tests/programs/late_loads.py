"""Loads in a forked worker, and then on a thread after this script has ended. Prints a word for each that works."""

import multiprocessing
import os
import threading

import numpy as np
import tensorflow as tf

from sessinit import SmartInit

tf.config.threading.set_intra_op_parallelism_threads(2)
stored = {"w": np.random.default_rng(0).random((3000, 3000), "float32")}
shared = tf.ones((3000, 3000))
model = {"w": tf.Variable(shared)}
model["w"].assign(shared)


def load(word):
    SmartInit(stored).init(model)
    print(word * np.array_equal(model["w"].numpy(), stored["w"]), flush=True)
    os._exit(0)


def after_the_script():
    threading.main_thread().join()
    load("late")


worker = multiprocessing.get_context("fork").Process(target=load, args=("forked",))
worker.start()
worker.join(60)
worker.kill()
threading.Thread(target=after_the_script).start()
