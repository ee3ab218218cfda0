import itertools
import sys
import traceback
import uuid

import pytest
import tensorflow as tf

from sessinit import AutoResume, SessInitError, SmartInit, load_checkpoint_vars, save_checkpoint_vars
from sessinit.tests import samples
from sessinit.tests.helpers import assert_same, free_ports, noise, python, refused, values_of
from sessinit.tests.servers import serving

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")

VALUES = {name: noise(600, 500) for name in "abcd"}
NAMES = ["m.safetensors", "m.npz", "m"]


def model_of(names):
    return {name: tf.Variable(noise(600, 500)) for name in names}


@pytest.fixture
def server(tmp_path):
    for name in NAMES:
        save_checkpoint_vars(VALUES, tmp_path / name)
    with serving(tmp_path) as running:
        yield running


@pytest.mark.parametrize("name", NAMES)
def test_only_the_needed_bytes_come_and_each_once(server, name):
    model = model_of("bd")
    SmartInit(f"{server.url}/{name}").init(model)
    assert_same(values_of(model), [VALUES["b"], VALUES["d"]])
    assert sum(server.sent) < 1.05 * 2 * VALUES["b"].nbytes


@pytest.mark.parametrize("format", samples.FORMATS)
def test_every_format_reads_as_from_the_disk(tmp_path, format):
    path = samples.write(format, tmp_path)
    with serving(tmp_path) as server:
        remote = load_checkpoint_vars(str(path).replace(str(tmp_path), server.url))
    assert_same(list(remote.values()), list(load_checkpoint_vars(path).values()))


@pytest.mark.parametrize("name", NAMES)
def test_a_server_without_ranges(server, name):
    server.ranges = False
    SmartInit(f"{server.url}/{name}").init(model := model_of("abcd"))
    assert_same(values_of(model), list(VALUES.values()))


def test_dropped_connections_are_tried_again(server):
    count = itertools.count()
    server.meddle = lambda handler, size: ["drop", 503, None][min(next(count), 2)] if size > 100_000 else None
    SmartInit(f"{server.url}/m.safetensors").init(model := model_of("abcd"))
    assert_same(values_of(model), list(VALUES.values()))


@pytest.mark.parametrize("trouble", ["dies", "changes"])
def test_trouble_midway_leaves_the_model_as_it_was(server, trouble):
    count = itertools.count()

    def meddle(handler, size):
        turn = next(count) if size > 100_000 else 0
        if trouble == "changes" and turn == 3:
            save_checkpoint_vars({name: -value for name, value in VALUES.items()}, server.folder / "m.safetensors")
        return "drop" if trouble == "dies" and turn >= 3 else None

    server.meddle = meddle
    with refused(model := model_of("abcd"), "cannot be read|changed while"):
        SmartInit(f"{server.url}/m.safetensors").init(model)


def test_a_refusal_is_not_a_missing_file(server):
    with pytest.raises(SessInitError, match="no such file"):
        SmartInit(f"{server.url}/other.npz")
    server.meddle = lambda handler, size: 403
    with pytest.raises(SessInitError, match="403"):
        SmartInit(f"{server.url}/m.npz")


@pytest.mark.parametrize("name", NAMES)
def test_credentials_reach_the_server_and_nothing_else(server, name, caplog):
    def guard(handler, size):
        return None if handler.path.endswith("?token=hush") and "Authorization" in handler.headers else 403

    server.meddle, url = guard, server.url.replace("://", "://me:hush@") + f"/{name}?token=hush"
    caplog.set_level("INFO")
    init = SmartInit(url)
    report = init.init(model_of("a"))
    server.meddle = lambda handler, size: 403
    with pytest.raises(SessInitError) as caught:
        init.init(model_of("a"))
    trace = "".join(traceback.format_exception(caught.value))
    assert len(report.loaded) == 1 and "hush" not in f"{report} {report.to_dict()} {caplog.text} {trace}"


def test_a_run_in_a_store():
    folder, model = f"memory://{uuid.uuid4().hex}", model_of("a")
    AutoResume(folder).init(model)
    for step, name in ((9, "b"), (10, "a")):
        save_checkpoint_vars({"a": VALUES[name]}, f"{folder}/model-{step}")
    AutoResume(folder).init(model)
    assert_same(values_of(model), [VALUES["a"]])


def test_a_missing_plug_in_has_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(SessInitError, match="pip install fsspec aiohttp"):
        SmartInit("http://127.0.0.1:1/m.npz")


S3_PROGRAM = """
import sys, numpy as np, s3fs, sessinit
from moto.server import ThreadedMotoServer

ThreadedMotoServer("127.0.0.1", int(sys.argv[1]), verbose=False).start()
s3fs.S3FileSystem().mkdir("bucket")
value = np.arange(1 << 20, dtype="float32")
for path, given in (("one/m.safetensors",) * 2, ("two/m.npz", "two"), ("run/model-3", "run/")):
    sessinit.save_checkpoint_vars({"w": value}, "s3://bucket/" + path)
    print(np.array_equal(sessinit.load_checkpoint_vars("s3://bucket/" + given)["w"], value))
"""


def test_s3_against_a_server_on_loopback():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")
    (port,) = free_ports(1)
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    assert python("-c", S3_PROGRAM, port, env=env).stdout.split() == ["True"] * 3
