"""How time, memory and reading grow. Each line is the median of three runs, each in a fresh process.

Linux only; needs 10 GiB of memory and of disk. Arguments name the cases to run.
"""

import contextlib
import functools
import gc
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile

import numpy as np
from measure import measured, proc_number, set_cache
from run import in_fresh_process, medians
from workloads import Module, Session, Shapes, ours, value

from sessinit import SmartInit
from sessinit.sources import writers
from sessinit.sources.tensors import Computed

DATA = ".data-00000-of-00001"


def written(folder: str, shapes: Shapes, same: bool = False) -> str:
    """A checkpoint, written one tensor at a time."""
    get = functools.lru_cache(1)(value)
    tensors = {
        f"v{i}": Computed(shape, "float32", functools.partial(get, 0 if same else i, shape))
        for i, shape in enumerate(shapes)
    }
    writers.write(f"{folder}/m", tensors)
    os.sync()
    return f"{folder}/m"


def gibibytes(folder: str, size: int) -> dict:
    shapes: Shapes = [(1024, 1024)] * 256 * size
    path, model, load = written(folder, shapes, same=True), Module(shapes), ours()
    set_cache([path + DATA], cold=False)
    with measured() as result:
        load(model, path)
    expected = value(0, shapes[0])
    assert all(np.array_equal(variable.numpy(), expected) for variable in model.variables)
    return result


def _write_objects(path: str, count: int) -> None:
    import tensorflow as tf

    tf.train.Checkpoint(model=Module([(2,)] * count).target).write(path)


def _many(folder: str, count: int, by_name: bool, method: str) -> dict:
    # Another process writes the file, or the load would reuse the memory that the writer has freed.
    write = (written, (folder, [(2,)] * count, True)) if by_name else (_write_objects, (f"{folder}/m", count))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(*write)
    model = Module([(2,)] * count)
    ours()  # for its imports
    with measured() as result:
        assert len(getattr(SmartInit(f"{folder}/m"), method)(model.target).loaded) == count
    return result


def plan_by_name(folder: str, count: int) -> dict:
    return _many(folder, count, True, "plan")


def plan_by_object_graph(folder: str, count: int) -> dict:
    return _many(folder, count, False, "plan")


def init_by_name(folder: str, count: int) -> dict:
    return _many(folder, count, True, "init")


def init_by_object_graph(folder: str, count: int) -> dict:
    return _many(folder, count, False, "init")


def hints(folder: str, count: int) -> dict:
    from sessinit.advice.hints import suggest
    from sessinit.backends.kinds import open_target
    from sessinit.matching.options import Options
    from sessinit.planning.planner import make_plan
    from sessinit.sources.weights import origin_of

    variables = Module([(2,)] * count).variables
    model = open_target({f"net/block{i // 2}/{('kernel', 'bias')[i % 2]}": v for i, v in enumerate(variables)}).model
    stored = origin_of({f"tower0/layer_{i // 2}/{'Wb'[i % 2]}": value(i, (2,)) for i in range(count)}).open()
    failed = make_plan(stored, model, Options())
    with measured() as result:
        assert f"would match {count:,} more" in suggest(failed, model, model.variables)[0]
    return result


def _timed(init: object, target: object, count: int) -> dict:
    ours()
    SmartInit({"w": [0.0]}).init({"w": Module([(1,)]).variables[0]})  # the first load of a process is slower
    with measured() as result:
        assert len(init.init(target).loaded) == count
    return result


def _blocks(count: int) -> tuple[dict, dict]:
    model = {f"block{i}/w": variable for i, variable in enumerate(Module([(1,)] * count).variables)}
    return model, {name: value(i, (1,)) for i, name in enumerate(model)}


def ignore_globs(folder: str, count: int) -> dict:
    model, stored = _blocks(2 * count)
    return _timed(SmartInit(stored, ignore=[f"block{i}/*" for i in range(count)]), model, count)


def rename_rules(folder: str, count: int) -> dict:
    model, stored = _blocks(count)
    rules = {f"^old{i}/": f"block{i}/" for i in range(count)}
    return _timed(
        SmartInit({name.replace("block", "old"): v for name, v in stored.items()}, rename=rules), model, count
    )


def parent_pointers(folder: str, count: int) -> dict:
    import tensorflow as tf

    def network(head: str) -> tf.Module:
        root = tf.Module()
        root.blocks = [Module([(2,)] * 2).target for _ in range(count)]
        for block in root.blocks:
            block.parent = root
        setattr(root, head, Module([(3,)]).target)
        return root

    path = tf.train.Checkpoint(model=network("old_head")).write(f"{folder}/m")
    return _timed(SmartInit(path), network("new_head"), 2 * count)


def chained(folder: str, count: int) -> dict:
    model, stored = _blocks(count)
    return _timed(SmartInit([{name: array} for name, array in stored.items()]), model, count)


def tenth(folder: str, count: int) -> dict:
    shapes: Shapes = [(1024, 1024)] * count
    path, model, load = written(folder, shapes, same=True), Module(shapes[: count // 10]), ours()
    set_cache([path + DATA], cold=True)
    counters = {"from_disk_mib": "read_bytes", "from_cache_or_disk_mib": "rchar"}
    before = {key: proc_number("io", counter) for key, counter in counters.items()}
    load(model, path)
    read = {key: (proc_number("io", counter) - before[key]) / 2**20 for key, counter in counters.items()}
    return {"file_mib": count * 4, **read}


def repeats(folder: str, in_session: int) -> dict:
    shapes: Shapes = [(1024, 1024)] * 16
    path, model, load = written(folder, shapes), (Session if in_session else Module)(shapes), ours()

    def after(loads: int) -> np.ndarray:
        for _ in range(loads):
            load(model, path)
        gc.collect()
        ops = len(model.target.graph.get_operations()) if in_session else 0
        return np.array([proc_number("status", "VmRSS") / 1024, len(os.listdir("/proc/self/fd")), ops])

    before = after(10)
    return dict(zip(("more_mib", "more_open_files", "more_ops"), after(100) - before, strict=True))


def _in_a_session(folder: str, count: int, from_one_tensor: bool, by_saver: bool) -> dict:
    """The time of Saver includes making it. Variables from one tensor need a Saver's ops, so there ours does too."""
    import tensorflow.compat.v1 as tf

    path = written(folder, [(8,)] * count)
    ours()
    with tf.Graph().as_default(), tf.Session() as session:
        shared = tf.zeros(8)
        variables = [tf.Variable(shared if from_one_tensor else tf.zeros(8), name=f"v{i}") for i in range(count)]
        session.run(shared)  # which hands the graph to the session
        with measured() as result:
            saver = tf.train.Saver() if by_saver or from_one_tensor else None
            if by_saver:
                saver.restore(session, path)
            else:
                SmartInit(path).init(session)
        assert all(np.array_equal(got, value(i, (8,))) for i, got in enumerate(session.run(variables)))
    return result


def session(folder: str, count: int) -> dict:
    return _in_a_session(folder, count, False, False)


def session_by_saver(folder: str, count: int) -> dict:
    return _in_a_session(folder, count, False, True)


def one_initial_value(folder: str, count: int) -> dict:
    return _in_a_session(folder, count, True, False)


def one_initial_value_by_saver(folder: str, count: int) -> dict:
    return _in_a_session(folder, count, True, True)


def parameter_servers(folder: str, shards: int) -> dict:
    import tensorflow as tf

    path, load = written(folder, [(1 << 20, 256)]), ours()
    with contextlib.ExitStack() as stack:
        unused = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [f"localhost:{listener.getsockname()[1]}" for listener in unused]
    cluster = {"ps": ports[:2], "worker": ports[2:]}
    serve = "import sys, time, tensorflow as tf; s = tf.distribute.Server({}, {!r}, {}); time.sleep(240)"
    tasks = [(job, index) for job, addresses in cluster.items() for index in range(len(addresses))]
    servers = [subprocess.Popen([sys.executable, "-c", serve.format(cluster, *task)]) for task in tasks]
    try:
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(cluster), rpc_layer="grpc")
        partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(shards)
        model = Module([])

        def zeros(partition_shape=None, partition_offset=None):
            return tf.zeros(partition_shape)

        with tf.distribute.ParameterServerStrategy(resolver, partitioner).scope():
            model.target.v0 = tf.Variable(zeros, shape=(1 << 20, 256), dtype=tf.float32)
        with measured() as result:
            load(model, path)
        assert np.array_equal(np.concatenate([s.numpy() for s in model.target.v0.variables]), value(0, (1 << 20, 256)))
        return result
    finally:
        for server in servers:
            server.kill()


CASES = {
    gibibytes: (1, 2, 4, 8),
    plan_by_name: (1000, 10_000, 100_000),
    plan_by_object_graph: (1000, 10_000, 100_000),
    init_by_name: (1000, 10_000, 100_000),
    init_by_object_graph: (1000, 10_000, 100_000),
    hints: (10_000,),
    ignore_globs: (200, 2000),
    rename_rules: (200, 2000),
    parent_pointers: (50, 500),
    chained: (50, 500),
    session: (2000, 20_000),
    session_by_saver: (2000, 20_000),
    one_initial_value: (200, 2000),
    one_initial_value_by_saver: (200, 2000),
    tenth: (250,),
    repeats: (0, 1),
    parameter_servers: (8,),
}

if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[2].isdigit():
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(globals()[sys.argv[1]](scratch, int(sys.argv[2]))), flush=True)
        os._exit(0)  # or a cluster's client would wait for its servers
    for case, arguments in CASES.items():
        for argument in arguments if case.__name__ in (sys.argv[1:] or [case.__name__]) else ():
            figures = medians([in_fresh_process("growth.py", case.__name__, str(argument)) for _ in range(3)])
            print(f"{case.__name__}({argument}):", ", ".join(f"{k} {v:,.3f}" for k, v in figures.items()), flush=True)
