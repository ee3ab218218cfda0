import pickle
import shutil
import uuid

import numpy as np
import pytest
import tensorflow as tf

import sessinit
from sessinit import AutoResume, SessInitError, SmartInit, best_checkpoint, get_checkpoint_path, open_weights
from sessinit.tests.helpers import (
    assert_same,
    fresh,
    noise,
    refused,
    save_v1,
    saved_by,
    session_of,
    v1,
    values_of,
)


def step_in(path):
    with open_weights(path) as weights:
        return int(weights["w"])


@pytest.fixture
def run(tmp_path):
    for step in (9, 10, 100):
        save_v1(tmp_path / "run/model", {"w": np.float32(step)}, step)
    return tmp_path / "run"


@pytest.mark.parametrize(
    "name",
    ["", "checkpoint", "model-100", "model-100.index", "model-100.meta", "model-100.data-00000-of-00001"],
)
def test_every_way_to_name_a_checkpoint(run, name):
    awkward = shutil.move(run, run.with_name("rün [1] *"))
    assert step_in(f"{awkward}/{name}") == 100


def test_relative_and_home_paths(run, monkeypatch):
    monkeypatch.setenv("HOME", str(run))
    monkeypatch.chdir(run)
    assert [step_in(path) for path in ("~/model-9", "model-10", "checkpoint", ".")] == [9, 10, 100, 100]


def test_without_a_state_file_the_newest_step_wins(run):
    (run / "checkpoint").unlink()
    assert step_in(run) == 100
    assert [step for _, step in sessinit.get_all_checkpoints(run)] == [9, 10, 100]
    sessinit.save_checkpoint_vars({"w": 0.0}, run / "best")
    with pytest.raises(SessInitError, match=r"unrelated.*best, model-9"):
        step_in(run)


def test_a_copied_folder_loads_its_own_files(run):
    copy = shutil.copytree(run, run.with_name("copy"))
    sessinit.save_checkpoint_vars({"w": np.float32(-1)}, copy / "model-100")
    model = fresh(w=())
    assert "beside it" in str(SmartInit(copy).init(model))
    assert_same(values_of(model), [-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "written",
    [
        r"C:\\new\\модель-9",
        r"C:\new\модель-9",
        "/gone/" + "".join(f"\\{b:o}" for b in "модель".encode()) + "-9",
    ],
)
def test_state_files_as_people_save_them(run, written, encoding):
    for file in run.glob("model-9.*"):
        file.rename(run / file.name.replace("model", "модель"))
    (run / "checkpoint").write_bytes(f'\r\n  model_checkpoint_path : "{written}" \r\n\r\n'.encode(encoding))
    assert step_in(run) == 9


def test_a_step_that_is_gone_is_reported(run, caplog):
    for file in run.glob("model-100.*"):
        file.unlink()
    model = fresh(w=())
    SmartInit(run).init(model)
    assert_same(values_of(model), [10])
    assert "model-100, which is gone" in caplog.text


def test_v1_shards(tmp_path):
    def build():
        made = []
        for number in (0, 1):
            with tf.device(f"/cpu:{number}"):
                made.append(v1.Variable(noise(2), name=f"v{number}"))
        return made, v1.train.Saver(sharded=True, write_version=1)

    with session_of(build, v1.ConfigProto(device_count={"CPU": 2})) as (session, (variables, saver)):
        expected, pattern = session.run(variables), saved_by(saver, session, tmp_path / "m")
    for path in (pattern, tmp_path, tmp_path / "m", tmp_path / "m-00001-of-00002", tmp_path / "m.meta"):
        assert_same(list(sessinit.load_checkpoint_vars(path).values()), expected)
    (tmp_path / "m-00000-of-00002").unlink()
    with pytest.raises(SessInitError, match="m-00000-of-00002: this shard is missing"):
        open_weights(tmp_path / "m-00001-of-00002")


@pytest.mark.parametrize("name", ["model-1", "m.npz", "m.safetensors"])
def test_gfile_paths(name):
    folder, value = f"ram://{uuid.uuid4().hex}/run", noise(3)
    for stored in (noise(3), value):
        sessinit.save_checkpoint_vars({"w": stored}, f"{folder}/{name}")
    for path in (f"{folder}/{name}", folder):
        model = fresh(w=(3,))
        SmartInit(path).init(model)
        assert_same(values_of(model), [value])
    with pytest.raises(SessInitError, match="no such file"):
        SmartInit(f"{folder}/mod")


def test_a_checkpoint_manager_on_gfile():
    folder, model = f"ram://{uuid.uuid4().hex}", fresh(w=(3,))
    saved = tf.train.Checkpoint(**fresh(w=(3,)))
    tf.train.CheckpointManager(saved, folder, 2).save()
    AutoResume(folder).init(tf.train.Checkpoint(**model))
    assert_same(values_of(model), [saved.w.numpy()])


def test_a_mistyped_path_suggests_its_neighbours(run):
    for typo, meant in ((run / "modle-100", run / "model-100"), (run.with_name("rum") / "model-9", run)):
        with pytest.raises(SessInitError, match=f"Did you mean {meant}"):
            SmartInit(typo)
    with pytest.raises(SessInitError, match="no such file"):
        SmartInit(run / "model-*")


def test_links_and_read_only_folders(run, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in run.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    (tmp_path / "snapshot").chmod(0o555)
    assert step_in(tmp_path / "snapshot") == 100


def test_a_model_folder_prefers_safetensors(tmp_path):
    sessinit.save_checkpoint_vars({"w": 1}, tmp_path / "model.safetensors")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(0))
    assert get_checkpoint_path(tmp_path) == str(tmp_path / "model.safetensors")


def test_best_checkpoint(tmp_path):
    for name in (
        "GCN_add_9_0.9.pt",
        "GCN_add_10_0.85.pt",
        "GCN_add_2_1e-3.pt",
        "GCN_add_3_nan.pt",
        "GCN_add_big_1_0.99.pt",
    ):
        (tmp_path / name).touch()
    pattern = "GCN_add_{epoch}_{acc:.3f}.pt"
    assert best_checkpoint(tmp_path, pattern, by="acc") == str(tmp_path / "GCN_add_9_0.9.pt")
    assert best_checkpoint(tmp_path, pattern, by="epoch") == str(tmp_path / "GCN_add_10_0.85.pt")
    assert best_checkpoint(tmp_path, pattern, by="acc", mode="min") == str(tmp_path / "GCN_add_2_1e-3.pt")
    assert (
        best_checkpoint(tmp_path, "GAT_{acc}.pt", by="acc") is best_checkpoint(tmp_path / "no", pattern, "acc") is None
    )
    assert best_checkpoint(tmp_path, "{name}_{epoch}_{acc}.pt", "acc") == str(tmp_path / "GCN_add_big_1_0.99.pt")
    for loss in (10.5, 9.25):
        sessinit.save_checkpoint_vars({"w": loss}, tmp_path / f"net[1]-{loss}")
    assert step_in(best_checkpoint(tmp_path, "net[1]-{loss}", by="loss", mode="min")) == 9
    with pytest.raises(SessInitError, match="no field"):
        best_checkpoint(tmp_path, pattern, by="loss")


@pytest.mark.parametrize(
    "pattern",
    ["net_{epoch}_{acc}.h5", "net-{epoch}-{acc}.weights.h5", "Net_{acc}", "other/net_{epoch}_{acc}.weights.h5"],
)
def test_best_checkpoint_refuses_a_pattern_that_nearly_fits(pattern, tmp_path):
    for name in ("net_1_0.91.weights.h5", "net_2_0.85.weights.h5", "log.txt"):
        (tmp_path / name).touch()
    with pytest.raises(SessInitError, match=r"though there are net_._0"):
        best_checkpoint(tmp_path, pattern, by="acc")
    whole = tmp_path / "net_{epoch}_{acc}.weights.h5"
    assert best_checkpoint(tmp_path, whole, by="acc") == str(tmp_path / "net_1_0.91.weights.h5")


@pytest.mark.parametrize(
    ("named", "present"),
    [
        ("model-9000", "pretrained-1"),
        ("resnet50-9000", "resnet101-200"),
        ("m-lr0.1-9", "m-lr0.01-20"),
        ("net_1.0_224.ckpt-200", "net_0.25_224.ckpt-100"),
        ("resnet50-05.ckpt", "resnet101-04.ckpt"),
        ("fold1", "fold2"),
    ],
)
@pytest.mark.parametrize("make", [SmartInit, AutoResume])
def test_a_state_file_never_leads_to_another_series(make, named, present, tmp_path):
    sessinit.save_checkpoint_vars({"w": 1.0}, tmp_path / present)
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\n')
    model = fresh(w=())
    with refused(model, "another series"):
        make(tmp_path).init(model)


@pytest.mark.parametrize(("named", "present"), [("ep3-300", "ep2-200"), ("w.03-0.31", "w.02-0.52")])
def test_a_state_file_leads_to_an_earlier_save_of_its_series(named, present, tmp_path):
    sessinit.save_checkpoint_vars({"w": 1.0}, tmp_path / present)
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\n')
    assert get_checkpoint_path(tmp_path) == str(tmp_path / present)


def test_a_pattern_of_checkpoints_may_end_in_a_metric(tmp_path):
    for value, name in enumerate(("w.01-0.52", "w.02-0.31")):
        sessinit.save_checkpoint_vars({"w": float(value)}, tmp_path / name)
    AutoResume(tmp_path, pattern="w.{epoch:02d}-{val_loss:.2f}").init(model := fresh(w=()))
    assert model["w"] == 1


def test_export_keeps_a_tensor_of_another_shape_and_a_file_of_another_kind(tmp_path):
    sessinit.save_checkpoint_vars({"head": np.ones(9)}, tmp_path / "m.npz")
    (tmp_path / "notes.npz").write_text("notes")
    for name in ("m.npz", "notes.npz"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(SessInitError, match="another path"):
            sessinit.export(fresh(head=(2,)), tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_auto_resume_reads_patterns_as_best_checkpoint_does(tmp_path):
    for epoch in (1, 2):
        sessinit.save_checkpoint_vars({"w": float(epoch)}, tmp_path / f"gcn_{epoch}_0.5.npz")
    model = fresh(w=())
    with refused(model, "nothing in it fits"):
        AutoResume(tmp_path, pattern="gcn-{epoch}.npz").init(model)
    AutoResume(tmp_path, pattern="{name}_{epoch}_{acc}.npz").init(model)
    assert model["w"] == 2


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m"])
@pytest.mark.parametrize("with_mapping", [True, False])
def test_export_does_not_replace_what_the_model_never_held(name, with_mapping, tmp_path):
    path, model = tmp_path / name, fresh(body=())
    sessinit.save_checkpoint_vars({"body": np.float32(1), "head": np.float32(2)}, path)
    mapping = SmartInit(path).init(model).mapping if with_mapping else None
    with pytest.raises(SessInitError, match="holds head"):
        sessinit.export(model, path, mapping=mapping)
    assert sessinit.load_checkpoint_vars(path) == {"body": 1, "head": 2}
    for value in (3, 4):
        model["body"].assign(value)
        sessinit.export(model, tmp_path / "new" / name, mapping=mapping)
    assert sessinit.load_checkpoint_vars(tmp_path / "new" / name) == {"body": 4}


def test_a_mapping_replaces_only_a_mapping(tmp_path):
    mapping, config = SmartInit({"w": 1.0}).init(fresh(w=())).mapping, tmp_path / "config.json"
    config.write_text('{"layers": 12}')
    with pytest.raises(SessInitError, match="is no mapping"):
        mapping.save(config)
    assert config.read_text() == '{"layers": 12}'
    mapping.save(tmp_path / "m.json")
    mapping.save(tmp_path / "m.json")


class TestAutoResume:
    def test_looks_at_the_folder_when_it_loads(self, tmp_path):
        model, init = fresh(w=()), AutoResume(tmp_path / "run", otherwise={"w": 1.0})
        init.init(model)
        assert_same(values_of(model), [1])
        save_v1(tmp_path / "run/model", {"w": np.float32(2)}, 5)
        init.init(model)
        assert_same(values_of(model), [2])

    @pytest.mark.parametrize("fault", ["no index", "cut data", "flipped bit"])
    def test_passes_over_a_broken_save(self, run, fault, caplog):
        data = run / "model-100.data-00000-of-00001"
        if fault == "no index":
            (run / "model-100.index").unlink()
        else:
            data.write_bytes(b"\1" * (4 if fault == "flipped bit" else 2))
        model = fresh(w=())
        AutoResume(run, otherwise={"w": 1.0}).init(model)
        assert_same(values_of(model), [10])
        assert "Passed over model-100" in caplog.text

    @pytest.mark.parametrize("pattern", ["*.index", "*.data*", "model*"])
    def test_never_starts_afresh_over_a_damaged_run(self, run, pattern):
        for file in run.glob(pattern):
            file.unlink()
        model = fresh(w=())
        with refused(model, "every checkpoint of this run is damaged"):
            AutoResume(run, otherwise={"w": 1.0}).init(model)

    def test_single_files(self, tmp_path):
        for epoch in (9, 10):
            np.savez(tmp_path / f"epoch_{epoch}.npz", w=np.float32(epoch))
        (tmp_path / "epoch_11.npz").write_bytes(b"PK")
        model = fresh(w=())
        AutoResume(tmp_path).init(model)
        assert_same(values_of(model), [10])
