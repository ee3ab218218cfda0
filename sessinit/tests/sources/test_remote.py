import contextlib
import functools
import http.server
import itertools
import os
import pathlib
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
import traceback
import uuid

import pytest
import tensorflow as tf

from sessinit import AutoResume, SessInitError, SmartInit, load_checkpoint_vars, save_checkpoint_vars
from sessinit.sources.remote import http_client, store
from sessinit.tests import samples
from sessinit.tests.helpers import assert_same, free_ports, noise, python, refused, values_of
from sessinit.tests.servers import serving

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
    pytest.importorskip("fsspec")
    folder, model = f"memory://{uuid.uuid4().hex}/run[1]", model_of("a")
    AutoResume(folder).init(model)
    for step, name in ((9, "b"), (10, "a")):
        save_checkpoint_vars({"a": VALUES[name]}, f"{folder}/model-{step}")
    AutoResume(folder).init(model)
    assert_same(values_of(model), [VALUES["a"]])


def test_a_missing_plug_in_has_its_install_command():
    with pytest.raises(SessInitError, match="pip install fsspec"):
        SmartInit("nosuchstore://bucket/m.npz")


SIGNED = "/m.npz?name=UTF-8%27%27a%2Fb%2f%7E%3B+c&part[0]=1&Signature=hush"


@pytest.mark.parametrize("given", [SIGNED, "/latest"])
def test_a_signed_address_arrives_as_written_and_only_for_get(server, given):
    def guard(handler, size):
        if handler.path == "/latest":
            return 302, {"Location": SIGNED}
        return None if (handler.command, handler.path) == ("GET", SIGNED) else 403

    server.meddle = guard
    assert_same([load_checkpoint_vars(server.url + given)["a"]], [VALUES["a"]])


@pytest.mark.parametrize("trouble", [403, 503, "drop"])
@pytest.mark.parametrize(
    "given", ["{}/latest", "{}" + SIGNED, "http://me:a /'hush@x@{host}/m.npz", "http://me:a 'hush@{host}/m.npz"]
)
def test_no_failure_shows_a_secret(server, given, trouble, caplog, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    caplog.set_level("DEBUG")
    server.meddle = lambda handler, size: (302, {"Location": SIGNED}) if handler.path == "/latest" else trouble
    with pytest.raises(SessInitError) as caught:
        load_checkpoint_vars(given.format(server.url, host=server.url.removeprefix("http://")))
    error, texts = caught.value, [caplog.text]
    while error:
        texts.append(repr(error))
        error = error.__cause__ or error.__context__
    assert "hush" not in " ".join(texts)


def test_a_store_s_error_is_not_kept(monkeypatch):
    def fail(self, path, **options):
        raise RuntimeError("https://store/m.npz?Signature=hush")

    monkeypatch.setattr(pytest.importorskip("fsspec.implementations.memory").MemoryFileSystem, "info", fail)
    with pytest.raises(SessInitError, match="cannot be read") as caught:
        load_checkpoint_vars("memory://m.npz")
    assert "hush" not in str(caught.value) and caught.value.__context__ is None


def test_an_address_that_went_through_pathlib_is_named_and_not_shown(server):
    with pytest.raises(SessInitError, match="begins with http://") as caught:
        SmartInit(pathlib.Path(server.url + SIGNED))
    assert "hush" not in str(caught.value)


def test_a_password_may_have_brackets(server):
    server.meddle = lambda handler, size: None if handler.headers["Authorization"] == "Basic bWU6YVti" else 401
    assert list(load_checkpoint_vars(server.url.replace("://", "://me:a[b@") + "/m.npz")) == list(VALUES)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_system_s_certificates_are_trusted_and_no_others(server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context, accept = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server.get_request
    context.load_cert_chain(certificate, key)
    server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), None)
    url = server.url.replace("http", "https") + "/m.npz"
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SessInitError, match="CERTIFICATE_VERIFY_FAILED"):
        load_checkpoint_vars(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(http_client, "_default_trust", functools.cache(http_client._default_trust.__wrapped__))
    assert_same([load_checkpoint_vars(url)["a"]], [VALUES["a"]])


def test_a_proxy_is_used(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        values = load_checkpoint_vars(f"http://127.0.0.1:{closed.getsockname()[1]}/m.npz")
    assert_same([values["a"]], [VALUES["a"]])


def test_retry_after_is_obeyed_within_reason(server, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    server.meddle = lambda handler, size: None if 7 in waits else (429, {"Retry-After": 7})
    assert list(load_checkpoint_vars(f"{server.url}/m.npz")) == list(VALUES)
    server.meddle = lambda handler, size: (503, {"Retry-After": 3600})
    with pytest.raises(SessInitError, match="asks to wait for 3,600 s"):
        SmartInit(f"{server.url}/m.npz")


@pytest.mark.parametrize("by", ["ETag", "ETags of the ranges alone", "If-Match"])
def test_ranges_from_two_replicas_are_not_mixed(server, by):
    if by != "If-Match":
        whole = 'W/"old"' if by == "ETag" else None
        server.etag = lambda file, size: whole if size > 1_000_000 else 'W/"new"' if size > 100_000 else 'W/"old"'
    else:
        server.meddle = lambda handler, size: 412 if size > 100_000 and "If-Match" in handler.headers else None
    with refused(model := model_of("abcd"), "changed while"):
        SmartInit(f"{server.url}/m.safetensors").init(model)


@pytest.mark.parametrize(
    ("start", "drip", "match"),
    [
        (b"", b"", "silent"),
        (b"HTTP/1.1 200 OK\r\nServer: ", b"x", "silent"),
        (b"HTTP/1.1 206 OK\r\nContent-Length: 4096\r\n\r\n", b"", "silent"),
        (b"HTTP/1.1 206 OK\r\nContent-Length: 4096\r\n\r\n", b"x", "less than 1 KiB"),
    ],
    ids=["no answer", "slow headers", "no body", "slow body"],
)
def test_a_silent_or_slow_server_is_given_up(server, monkeypatch, start, drip, match):
    monkeypatch.setattr(store, "SILENT_SECONDS", 0.3)
    monkeypatch.setattr(store, "SLOW_SECONDS", 0.2)
    done, stalled = threading.Event(), []

    def stall(handler, size):
        if size > 1:
            stalled.append(size)
            handler.wfile.write(start)
            while not done.wait(0.01):
                handler.wfile.write(drip)

    server.meddle = stall
    with contextlib.ExitStack() as stack, pytest.raises(SessInitError, match=match):
        stack.callback(done.set)
        load_checkpoint_vars(f"{server.url}/m.safetensors")
    assert len(stalled) <= 2


def test_a_refused_neighbour_does_not_end_the_load(server):
    samples.keras_model().save_weights(str(server.folder / "model.weights.h5"))
    server.meddle = lambda handler, size: None if handler.path == "/model.weights.h5" else 403
    expected = load_checkpoint_vars(server.folder / "model.weights.h5")
    assert_same(list(load_checkpoint_vars(f"{server.url}/model.weights.h5").values()), list(expected.values()))


def test_the_names_in_a_listing_are_literal(tmp_path):
    for step in (1, 2):
        save_checkpoint_vars({"w": float(step)}, tmp_path / f"a b/100% #é[x]=y-{step}.npz")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert load_checkpoint_vars(f"http://127.0.0.1:{server.server_port}/a%20b")["w"] == 2
        finally:
            server.shutdown()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("ranges", [True, False])
def test_a_full_temporary_disk_is_named(server, monkeypatch, ranges):
    server.ranges = ranges
    monkeypatch.setattr(tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "r+b"))
    with pytest.raises(SessInitError, match=r"temporary copy in .* No space"):
        load_checkpoint_vars(f"{server.url}/m.npz")


S3_PROGRAM = """
import sys, numpy as np, s3fs, sessinit
from moto.server import ThreadedMotoServer

ThreadedMotoServer("127.0.0.1", int(sys.argv[1]), verbose=False).start()
s3fs.S3FileSystem().mkdir("bucket")
value = np.arange(1 << 20, dtype="float32")
for path, given in (("one/m.safetensors",) * 2, ("two[1]/m.npz", "two[1]"), ("run/model-3", "run/")):
    sessinit.save_checkpoint_vars({"w": value}, "s3://bucket/" + path)
    print(np.array_equal(sessinit.load_checkpoint_vars("s3://bucket/" + given)["w"], value))
try:
    sessinit.save_checkpoint_vars({"w": value}, "s3://bukcet/run/m.npz")
except sessinit.SessInitError:
    print(s3fs.S3FileSystem().ls("", refresh=True) == ["bucket"])
weights = sessinit.open_weights("s3://bucket/one/m.safetensors")
sessinit.save_checkpoint_vars({"w": -value}, "s3://bucket/one/m.safetensors")
try:
    weights["w"]
except sessinit.SessInitError as error:
    print("changed while" in str(error))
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
    assert python("-c", S3_PROGRAM, port, env=env).stdout.split() == ["True"] * 5
