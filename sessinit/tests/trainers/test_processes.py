"""Clusters and restarts, with real processes on loopback."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import sessinit
from sessinit import SmartInit
from sessinit.tests.helpers import assert_same, free_ports, noise, processes, python, saved_by, session_of, v1

PROGRAMS = Path(__file__).parents[1] / "programs"


def test_two_mirrored_workers_load_together_or_not_at_all(tmp_path):
    value = noise(3)
    for name in ("good", "damaged"):
        sessinit.save_checkpoint_vars({"w": value, "total": np.int32(7)}, tmp_path / name)
    (tmp_path / "damaged.data-00000-of-00001").write_bytes(bytes(16))
    cluster = {"worker": [f"localhost:{port}" for port in free_ports(2)]}
    arguments = [PROGRAMS / "worker.py", tmp_path / "good", tmp_path / "damaged"]
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)]
    with processes(*((arguments, {"TF_CONFIG": config}) for config in configs)) as workers:
        first, second = (json.loads(worker.communicate(timeout=150)[0]) for worker in workers)
    for outcomes, causes in (
        (first, ["another worker", "another worker"]),
        (second, ["checksum", "no such file"]),
    ):
        for outcome, cause in zip(outcomes, [*causes, "different weights"], strict=False):
            assert cause in outcome["error"] and outcome["w"] == [0, 0, 0]
        assert outcomes[3] == {"error": "", "w": value.tolist(), "total": 7}


def test_parameter_servers(tmp_path):
    def table(parts, axis):
        return tf.convert_to_tensor(
            v1.get_variable("table", (1001, 22_000), partitioner=v1.fixed_size_partitioner(parts, axis))
        )

    with session_of(lambda: (table(3, 1), v1.train.Saver())) as (session, (by_columns, saver)):
        expected, sources = [session.run(by_columns)], [saved_by(saver, session, tmp_path / "columns")]
    for name, rows in (("whole.npz", 1001), ("oversized.npz", 1002)):
        value = noise(rows, 22_000)
        np.savez(tmp_path / name, table=value)
        sources.append(tmp_path / name)
        expected.append(value if rows == 1001 else expected[-1])
    ports = [f"localhost:{port}" for port in free_ports(3)]
    cluster = json.dumps({"ps": ports[:2], "worker": ports[2:]})
    tasks = [([PROGRAMS / "server.py", cluster, *task, 150], {}) for task in (("ps", 0), ("ps", 1), ("worker", 0))]
    with processes(*tasks):

        def in_graph():
            with v1.device(v1.train.replica_device_setter(2, worker_device="/job:worker")):
                return table(4, 0)

        with tf.Graph().as_default() as graph:
            spread = in_graph()
        with v1.Session(f"grpc://{ports[2]}", graph) as session:
            graph.finalize()
            SmartInit(sources[0], strict=True).init(session)
            assert_same([session.run(spread)], expected[:1])
        devices = python(PROGRAMS / "coordinator.py", cluster, tmp_path / "out.npy", *sources, timeout=140).stdout
    assert_same(np.load(tmp_path / "out.npy"), expected)
    assert "/job:ps/replica:0/task:0" in devices and "/job:ps/replica:0/task:1" in devices


def test_a_killed_job_ends_as_an_uninterrupted_one(tmp_path):
    pretrained = {
        f"{layer}/{name}": noise(*shape) for layer in "ab" for name, shape in (("kernel", (3, 3)), ("bias", (3,)))
    }
    np.savez(tmp_path / "pretrained.npz", **pretrained)

    def job(name):
        return [
            PROGRAMS / "restartable.py",
            tmp_path / "pretrained.npz",
            tmp_path / name,
            tmp_path / f"{name}.npz",
        ]

    with processes((job("whole"), {}), ([*job("killed"), 10], {})) as (whole, killed):
        assert [killed.stdout.readline().strip() for _ in "ab"] == ["start 0", "waiting"]
        assert whole.wait(120) == 0
    newest = tmp_path / "killed/ckpt-3.data-00000-of-00001"
    newest.write_bytes(newest.read_bytes()[:100])
    resumed = python(*job("killed"))
    assert resumed.stdout.strip() == "start 6" and resumed.stderr.count("Passed over ckpt-3") == 1
    assert_same(*(list(np.load(tmp_path / f"{name}.npz").values()) for name in ("killed", "whole")))


@pytest.mark.skipif(not importlib.util.find_spec("tensorpack"), reason="needs tensorpack")
def test_agrees_with_tensorpack(tmp_path, keras2):
    legacy = {"TF_USE_LEGACY_KERAS": "1"} if keras2.__name__ == "tf_keras" else {}
    assert python(PROGRAMS / "against_tensorpack.py", tmp_path, env=legacy).stdout.endswith("agreed\n")
