"""Fuzzes the parsers with atheris. Not part of the test run.

    python sessinit/tests/programs/fuzz.py seeds FOLDER
    python sessinit/tests/programs/fuzz.py TARGET FOLDER [SECONDS] [--large]

--large puts 400 MiB of zeros after each input, so that a wrong length is no longer stopped by the end of the file.

Checksums are switched off, so that mutations reach the code behind them. Any exception but SessInitError is
written to FOLDER/findings, once for each place; libFuzzer stops on a crash, a hang or a huge allocation.
"""

import argparse
import contextlib
import os
import shutil
import sys
import traceback
from pathlib import Path

TARGETS = ["index", "graph", "v1", "frozen", "zip", "npy", "torch", "safetensors", "text", "hdf5", "mapping"]
TARGETS += ["onnx", "gguf", "flax", "tfjs", "pickle"]


def write_seeds(folder):
    import numpy as np
    import tensorflow as tf
    import torch

    from sessinit.tests import samples
    from sessinit.tests.helpers import KERASES, ROOT, saved_by, session_of, v1
    from sessinit.tests.models import train_step
    from sessinit.tests.sources import test_exported_formats, test_gguf, test_onnx

    def seed(target, data):
        (folder / target).mkdir(parents=True, exist_ok=True)
        (folder / target / str(len(list((folder / target).iterdir())))).write_bytes(data)

    def partitioned(version):
        v1.get_variable("table", (4, 3), partitioner=v1.fixed_size_partitioner(2))
        v1.Variable(["a", "bc"], name="text")
        return v1.train.Saver(write_version=version)

    work = folder / "work"
    work.mkdir(parents=True)
    single = {
        "V1": "v1",
        "frozen": "frozen",
        "npz": "zip",
        "compressed npz": "zip",
        "torch": "zip",
        "npy": "npy",
    }
    single |= {"legacy torch": "torch", "safetensors": "safetensors", "sharded safetensors": "text"}
    for format, target in (single | {"h5": "hdf5", "weights.h5": "hdf5"}).items():
        seed(target, Path(samples.write(format, work / format)).read_bytes())
    for version, target, suffix in ((1, "v1", ""), (2, "index", ".index")):
        with session_of(lambda version=version: partitioned(version)) as (session, saver):
            seed(target, Path(saved_by(saver, session, work / f"v{version}") + suffix).read_bytes())
    seed("text", (work / "checkpoint").read_bytes())
    seed("text", "the\r\ncat\r\n".encode("utf-16"))
    for keras in KERASES.values():
        model, optimizer = samples.keras_model(keras), keras.optimizers.Adam()
        train_step(model, optimizer)
        state = tf.train.Checkpoint(model=model, optimizer=optimizer, data=iter(tf.data.Dataset.range(2)))
        prefix = state.write(str(folder / "objects"))
        seed("index", Path(prefix + ".index").read_bytes())
        seed("graph", tf.train.load_variable(prefix, "_CHECKPOINTABLE_OBJECT_GRAPH"))
    samples.keras_model().export(work / "export")
    seed("frozen", (work / "export/saved_model.pb").read_bytes())
    base = torch.arange(6.0).reshape(2, 3)
    rich = {
        "state_dict": {"t": base.T, "u": base.to(torch.float8_e5m2)},
        "args": argparse.Namespace(a=np.ones(2)),
    }
    torch.save(rich, work / "rich")
    seed("zip", (work / "rich").read_bytes())
    torch.save({**rich, "state_dict": [base.T, base[1]]}, work / "rich", _use_new_zipfile_serialization=False)
    seed("torch", (work / "rich").read_bytes())
    np.save(work / "nested.npy", {"a": [np.ones((2, 2), ">f4", "F"), np.int8(1)], "b": {"c": "text", "d": [1, 2]}})
    seed("npy", (work / "nested.npy").read_bytes())
    seed("mapping", (ROOT / "sessinit/tests/mapping_version_1.json").read_bytes())
    (work / "exports").mkdir()
    for format, write in test_exported_formats.WRITERS.items():
        seed(next(word for word in format.split() if word in TARGETS), write(work / "exports").read_bytes())
    seed("gguf", test_exported_formats.write_gguf(work, "Q4_0").read_bytes())
    changed = {
        test_gguf.Q: np.ones((16, 2), "f4"),
        "blk.0.attn_q.scale": np.ones(1, "f4"),
        test_gguf.QKV: np.ones(32, "f4"),
    }
    for architecture in ("llama", "falcon"):
        seed("gguf", test_gguf.write(work, architecture, changed).read_bytes())
    test_onnx.test_constants_subgraphs_and_sparse_tensors(work)
    seed("onnx", (work / "m.onnx").read_bytes())
    test_onnx.test_dequantize_linear(work, "int4", (2, 4), {"axis": 0, "block_size": 3})
    seed("onnx", (work / "m.onnx").read_bytes())
    for nodes in test_onnx.LINEAR.values():
        seed("onnx", test_onnx.write(work, nodes("fc.weight"), {"fc.weight": np.ones((2, 2), "f4")}).read_bytes())


def fuzz(target, folder, seconds, large):
    import atheris

    with atheris.instrument_imports(include=["sessinit"]):
        import sessinit
        from sessinit.mappings.mapping import as_mapping
        from sessinit.sources import spans
        from sessinit.sources.source import Source, parsing
        from sessinit.sources.tensorflow import export_scopes, object_graph, table
        from sessinit.sources.tensors import Computed

    class Anything(int):
        def __ne__(self, other):
            return False

    table.mask = table.unmask = Anything
    spans.Span._compare = lambda self, value: None
    scratch = folder / f"scratch-{target}"
    shutil.copytree(folder / "work/sharded safetensors", scratch, dirs_exist_ok=True)
    shutil.copytree(folder / "work/exports", scratch, dirs_exist_ok=True)
    shutil.copy(folder / "objects.data-00000-of-00001", scratch / "c.data-00000-of-00001")
    (folder / "findings").mkdir(exist_ok=True)
    with sessinit.open_weights(folder / "objects") as weights:
        objects = dict(weights)

    def read_all(path):
        with sessinit.open_weights(path) as weights:
            for name in weights:
                if weights._opened.entries[name].nbytes < 1 << 24:
                    weights[name]

    def read_graph(data):
        import numpy as np

        source = Source("graph", "checkpoint")
        for name, value in {**objects, object_graph.KEY: np.array(data, object)}.items():
            source.add(
                name,
                Computed(value.shape, "string" if value.dtype.hasobject else value.dtype.name, value.copy),
            )
        with parsing("graph", "it"):
            object_graph.describe(source)

    def read_scopes(data):
        with Source(str(scratch / "variables/variables"), "SavedModel") as source:
            source.open(str(path))
            export_scopes.scopes_by_node(source)

    path = scratch / {"index": "c.index", "frozen": "saved_model.pb"}.get(target, "input")
    calls = {
        "graph": [read_graph],
        "frozen": [read_scopes, lambda data: read_all(shutil.copy(path, scratch / "input"))],
        "mapping": [lambda data: as_mapping(path)],
        "text": [lambda data: read_all(path), lambda data: sessinit.transforms.remap_vocabulary(path, path)],
    }.get(target, [lambda data: read_all(path)])

    def one_input(data):
        path.write_bytes(data)
        if large:
            os.truncate(path, len(data) + (400 << 20))
        for call in calls:
            try:
                with contextlib.suppress(sessinit.SessInitError):
                    call(data)
            except Exception as error:
                where = [frame for frame in traceback.extract_tb(error.__traceback__) if "sessinit" in frame.filename][
                    -1
                ]
                finding = folder / "findings" / f"{target}-{type(error).__name__}-{where.name}-{where.lineno}"
                if not finding.exists():
                    finding.write_bytes(data)

    limits = [
        "-timeout=10",
        "-rss_limit_mb=2048",
        f"-max_total_time={seconds}",
        f"-artifact_prefix={folder}/findings/{target}-",
    ]
    atheris.Setup([sys.argv[0], str(folder / target), *limits], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=["seeds", *TARGETS])
    parser.add_argument("folder", type=Path)
    parser.add_argument("seconds", type=int, nargs="?", default=300)
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    if arguments.target == "seeds":
        write_seeds(arguments.folder)
    else:
        fuzz(arguments.target, arguments.folder, arguments.seconds, arguments.large)
