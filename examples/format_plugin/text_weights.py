"""A format for sessinit in a package of its own: a line for each vector, with its name and then its numbers."""

import functools

import numpy as np


def recognises(head):
    return head.startswith(b"# text weights")


def tensors(stream):
    def read(position):
        stream.seek(position)
        return np.array(stream.readline().split()[1:], "float32")

    stream.readline()
    while words := (line := stream.readline()).split():
        yield words[0].decode(), (len(words) - 1,), "float32", functools.partial(read, stream.tell() - len(line))
