"""Files that are something else, that lie, or that are past a limit."""

import argparse
import gzip
import io
import json
import os
import pickle
import struct
import sys
import tarfile
import zipfile

import h5py
import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, average, load_checkpoint_vars, open_weights
from sessinit.cli.main import main
from sessinit.tests import samples
from sessinit.tests.helpers import assert_same, fresh, noise, python, values_of


def tar():
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.h5"))
    return stream.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def npy(descr, shape, data=b""):
    header = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + data


def safetensors(header, data=b""):
    encoded = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + data


OTHER_FILES = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>",
    "gzip archive": gzip.compress(tar()),
    "tar archive": tar(),
    "zip archive of other files": zipped({"readme.txt": "hello"}),
    "ONNX": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x00",
    "TFLite": b"\x1c\0\0\0TFL3" + bytes(30),
    "GGUF": b"GGUF\3\0\0\0" + bytes(30),
    "plain pickle": pickle.dumps({"w": 1}),
    "no shard index": b'{"architectures": []}',
    "one array, without a name": npy("<f4", (1,), bytes(4)),
    "no weight file": b"hello",
}


@pytest.mark.parametrize("what", OTHER_FILES)
def test_says_what_the_file_really_is(what, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(OTHER_FILES[what])
    with pytest.raises(SessInitError, match=f"model.safetensors: .*{what}"):
        open_weights(tmp_path)


def test_torch_programs_are_refused(torch, tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module")
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "script")
    for name, what in (("module", "whole pickled module"), ("script", "TorchScript")):
        with pytest.raises(SessInitError, match=f"{what}.*state_dict"):
            open_weights(tmp_path / name)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_numpy_pickle_runs_code(tmp_path):
    np.save(tmp_path / "m.npy", {"w": noise(2), "x": MakesAFolder(tmp_path / "ran")})
    np.savez(tmp_path / "m.npz", x=np.array(MakesAFolder(tmp_path / "ran")))
    for name in ("m.npy", "m.npz"):
        with pytest.raises(SessInitError, match="mkdir"):
            open_weights(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zip_format", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
def test_foreign_objects_in_a_torch_file_are_named_and_inert(torch, zip_format, protocol, tmp_path):
    base, model = torch.from_numpy(noise(4, 6)), fresh(w=(3,))
    views = {"w": base[1, ::2], "t": base.T, "e": base[0].expand(2, 6), "p": torch.nn.Parameter(base[2:])}
    saved = {
        "state_dict": views,
        "args": argparse.Namespace(rate=np.float64(1)),
        "x": MakesAFolder(tmp_path / "ran"),
    }
    torch.save(saved, tmp_path / "m", pickle_protocol=protocol, _use_new_zipfile_serialization=zip_format)
    assert_same(list(load_checkpoint_vars(tmp_path / "m").values()), [view.detach() for view in views.values()])
    report = SmartInit(tmp_path / "m").init(model)
    assert_same(values_of(model), [views["w"]])
    assert "args (argparse.Namespace)" in str(report) and "mkdir" in str(report) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../m", "/etc/hostname", "a/../../m", "..\\m", "C:\\m", "ram://m"])
def test_a_shard_index_stays_in_its_folder(name, tmp_path):
    (tmp_path / "index").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(SessInitError, match="outside its folder"):
        open_weights(tmp_path / "index")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_shard_index_as_editors_save_it(encoding, tmp_path):
    index = samples.write("sharded safetensors", tmp_path)
    (tmp_path / "shard-a").rename(tmp_path / "blob")
    (tmp_path / "часть").symlink_to(tmp_path / "blob")
    index.write_bytes(("\n" + index.read_text().replace("shard-a", "часть")).replace("\n", "\r\n\r\n").encode(encoding))
    np.testing.assert_equal(load_checkpoint_vars(index), samples.VALUES)


def torch_zip(shape, strides, offset=0):
    def numbers(values):
        return b"(" + b"".join(b"I%d\n" % value for value in values) + b"t"

    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI2\ntQ"
    tensor = (
        b"ctorch._utils\n_rebuild_tensor_v2\n("
        + storage
        + b"I%d\n" % offset
        + numbers(shape)
        + numbers(strides)
        + b"tR"
    )
    return zipped({"m/data.pkl": b"}Vw\n" + tensor + b"s.", "m/data/0": bytes(8)})


def bomb():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("w.npy", "w") as member:
        member.write(npy("|u1", (257 << 20,)))
        for _ in range(257):
            member.write(bytes(1 << 20))
    return stream.getvalue()


def sparse_hdf5():
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        file.create_dataset("w", (1 << 40,), "f4", chunks=(1024,))
    return stream.getvalue()


def broadcast_constant():
    graph = tf.compat.v1.GraphDef()
    node = graph.node.add(name="w", op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0, shape=(1 << 20, 1 << 20)))
    return graph.SerializeToString()


LIES = {
    "huge header": (lambda: struct.pack("<Q", 1 << 40) + b'{"', "header size"),
    "huge tensor": (
        lambda: safetensors({"w": {"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 1 << 40]}}),
        "cut short",
    ),
    "negative shape": (
        lambda: safetensors({"w": {"dtype": "U8", "shape": [-1], "data_offsets": [1, 0]}}),
        "impossible",
    ),
    "huge array": (lambda: zipped({"w.npy": npy("<f4", (1 << 40,))}), "bytes for"),
    "huge bytes": (lambda: npy("|O", (), b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40)), "malformed"),
    "huge memo": (lambda: npy("|O", (), b"Nr\xff\xff\xff\x7fh\0."), "malformed"),
    "deep lists": (lambda: npy("|O", (), b"]" * 5000 + b"a" * 4999 + b"."), "nesting depth"),
    "deep json": (lambda: struct.pack("<Q", 10**5 + 5) + b'{"a":' + b"[" * 10**5, "malformed"),
    "doubling tuples": (lambda: npy("|O", (), b"N" + b"2\x86" * 60 + b"."), "number of entries"),
    "stride past the end": (lambda: torch_zip((2,), (1 << 30,)), "too few bytes"),
    "negative stride": (lambda: torch_zip((2,), (-1,)), "impossible"),
    "offset past the end": (lambda: torch_zip((2,), (1,), 1), "too few bytes"),
    "endless broadcast": (lambda: torch_zip((1 << 40,), (0,)), "compression ratio"),
    "zip bomb": (bomb, "compression ratio"),
    "sparse hdf5": (sparse_hdf5, "compression ratio"),
    "broadcast constant": (broadcast_constant, "compression ratio"),
}
UNDER_A_CAP = """
import json, resource, sys, h5py, sessinit
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
spent = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
resource.setrlimit(resource.RLIMIT_CPU, (spent + len(sys.argv),) * 2)  # a second for each file
for path in sys.argv[1:]:
    try:
        print(json.dumps(list(sessinit.load_checkpoint_vars(path))))
    except sessinit.SessInitError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_lies_and_limits_are_refused_under_a_memory_cap(tmp_path):
    for name, (make, _) in LIES.items():
        (tmp_path / name).write_bytes(make())
    answers = python("-c", UNDER_A_CAP, *(tmp_path / name for name in LIES)).stdout.splitlines()
    for (name, (_, cause)), answer in zip(LIES.items(), answers, strict=True):
        assert name in answer and cause in answer


def test_a_state_file_that_also_looks_like_a_checkpoint(tmp_path):
    table_end = bytes.fromhex("57fb808b247547db")
    (tmp_path / "m").write_bytes(b'model_checkpoint_path: "gone"\n' + b" " * 48 + table_end)
    with pytest.raises(SessInitError, match="damaged"):
        open_weights(tmp_path / "m")


@pytest.mark.parametrize("entry", [bytes(16), struct.pack("<H6xq", 1, -16)])
def test_a_string_heap_that_hdf5_would_loop_on(entry, tmp_path):
    with h5py.File(tmp_path / "m", "w") as file:
        file.attrs["layer_names"] = ["a"]
    data = (tmp_path / "m").read_bytes()
    first = data.index(b"GCOL") + 16
    (tmp_path / "m").write_bytes(data[:first] + entry + data[first + 16 :])
    result = python("-m", "sessinit", "ls", tmp_path / "m", check=False, timeout=30)
    assert result.returncode == 2 and "heap" in result.stderr


def test_an_object_graph_that_is_too_deep(tmp_path):
    root = inner = tf.Module()
    for _ in range(101):
        inner.next = tf.Module()
        inner = inner.next
    with pytest.raises(SessInitError, match="nesting depth"):
        open_weights(tf.train.Checkpoint(root).write(str(tmp_path / "m")))


def test_no_error_holds_a_raw_control_character():
    with pytest.raises(SessInitError, match=r"\\x1b\[2J"):
        average([{"w": noise(2)}, {"w": noise(2), "\x1b[2J": noise(2)}])


@pytest.mark.parametrize(
    ("name", "match"),
    [("_METADATA", "Orbax"), ("7/_CHECKPOINT_METADATA", "Orbax"), ("__0_0.distcp", "torch.distributed")],
)
def test_folders_that_are_named_and_not_read(tmp_path, name, match):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(SessInitError, match=match):
        load_checkpoint_vars(tmp_path)
    assert main(["verify", str(tmp_path)]) == 2
