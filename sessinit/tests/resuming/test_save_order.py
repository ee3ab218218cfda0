"""SmartInit, AutoResume and best_checkpoint agree on a folder's newest save. No framework is needed."""

import os
import random
import re
from collections import Counter

import numpy as np
import pytest

from sessinit import SessInitError, best_checkpoint, get_checkpoint_path, open_weights, save_checkpoint_vars
from sessinit.resuming.newest import newest_whole

NAMES = [
    "{epoch}.npz",
    "epoch-{epoch:02d}.safetensors",
    "{loss:.2f}-{epoch:02d}.npz",
    "w.{epoch}-{loss:.2f}.npz",
    "model-{epoch}",
    "ep{epoch}_step{step}",
    "{epoch}/model.npz",
]


def save(path, step, time):
    save_checkpoint_vars({"w": np.float32([step]), "global_step": np.int64(step)}, path)
    for file in path.parent.glob(path.name + "*"):
        os.utime(file, (time, time))


def random_run(folder, draw):
    """A run whose steps and times may contradict its names, with strays, a damaged save or a stale state file."""
    pattern, epochs = draw.choice(NAMES), sorted(draw.sample(range(1, 13), draw.randint(1, 4)))
    steps, times = ([10 * epoch for epoch in epochs] for _ in range(2))
    for values in (steps, times):
        if draw.random() < 0.4:
            draw.shuffle(values)
    names = [pattern.format(epoch=epoch, step=10 * epoch, loss=draw.random()) for epoch in epochs]
    for name, step, time in zip(names, steps, times, strict=True):
        save(folder / name, step, 1e9 + time / 200)
    if draw.random() < 0.3:
        save(folder / draw.choice(["best.npz", "last.npz", "final.npz", "pretrained.npz", "other-3.npz"]), 500, 2e9)
    if "." not in pattern and draw.random() < 0.6:
        named = draw.choice([*names, pattern.format(epoch=6, step=60)])
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\n')
        os.utime(folder / "checkpoint", (1e9, 1e9))
    if draw.random() < 0.2:
        hit = folder / draw.choice(names)
        hit.write_bytes(b"") if hit.exists() else os.remove(f"{hit}.index")
    return pattern


def resumed_from(folder, pattern=None):
    """The path that AutoResume takes."""
    newest = newest_whole(str(folder), pattern)
    newest.save.source.close()
    return newest.save.location.path


def test_smart_init_and_auto_resume_agree_or_refuse(tmp_path):
    outcomes = Counter()
    for seed in range(300):
        folder = tmp_path / str(seed)
        random_run(folder, random.Random(seed))
        try:
            taken, resumed = get_checkpoint_path(folder), resumed_from(folder)
            open_weights(taken).close()
        except SessInitError:
            outcomes["refused"] += 1
        else:
            assert taken == resumed, seed
            outcomes["agreed"] += 1
    assert outcomes["agreed"] > 150 and outcomes["refused"] > 30


def test_of_equal_scores_best_checkpoint_takes_what_auto_resume_does(tmp_path):
    pattern = "{loss:.2f}_{epoch}_{acc}.npz"
    for seed in range(20):
        folder, draw = tmp_path / str(seed), random.Random(seed)
        for epoch in draw.sample(range(1, 13), 3):
            save(folder / pattern.format(loss=draw.random(), epoch=epoch, acc=0.5), epoch, 1e9 + epoch)
        best = {best_checkpoint(folder, pattern, "acc", mode) for mode in ("max", "min")}
        assert best == {resumed_from(folder, pattern), resumed_from(folder), get_checkpoint_path(folder)}
        assert len(best) == 1


def test_smart_init_refuses_where_a_stored_step_beats_the_name(tmp_path):
    save(tmp_path / "9.npz", 10, 1e9)
    save(tmp_path / "2.npz", 20, 1e9 + 5)
    assert resumed_from(tmp_path).endswith("2.npz")
    with pytest.raises(SessInitError, match=r"2\.npz holds a later step"):
        get_checkpoint_path(tmp_path)


DATA = ".data-00000-of-00001"


def run_of(folder, pattern, epochs=(1, 2, 3)):
    """As the frameworks write it: each checkpoint has a state file beside it, and each SavedModel a graph."""
    for epoch in epochs:
        path = folder / pattern.format(epoch=epoch)
        save(path, epoch, 1e9 + epoch)
        if path.name == "variables":
            (path.parent.parent / "saved_model.pb").touch()
        elif not path.exists():
            (path.parent / "checkpoint").write_text(f'model_checkpoint_path: "{path.name}"\n')
    return path


def step_and_warnings(folder, pattern=None):
    newest = newest_whole(str(folder), pattern)
    newest.save.source.close()
    return newest.save.step, " ".join(newest.warnings)


LAYOUTS = ["cp-{epoch}", "weights.h5.{epoch}", "ep{epoch}/cp.ckpt", "ep{epoch}/variables/variables"]


@pytest.mark.parametrize("part", [".index", DATA])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_part_is_passed_over_by_name_unless_it_is_only_out_of_reach(layout, part, tmp_path):
    lost = f"{run_of(tmp_path, layout)}{part}"
    os.remove(lost)
    for pattern in (None, layout.split("/")[0]):
        step, warnings = step_and_warnings(tmp_path, pattern)
        assert step == 2 and lost in warnings
    os.symlink(tmp_path / "not mounted", lost)
    with pytest.raises(SessInitError, match="not mounted"):
        newest_whole(str(tmp_path), None)


@pytest.mark.parametrize("content", [bytes(9000), b"PK\3"])
def test_a_blank_or_cut_file_in_a_subfolder_is_passed_over(content, tmp_path):
    run_of(tmp_path, "ep{epoch}/model.npz").write_bytes(content)
    assert step_and_warnings(tmp_path)[0] == 2


def test_shards_without_their_index_in_a_subfolder_are_passed_over(tmp_path):
    newest = run_of(tmp_path, "ep{epoch}/model.safetensors")
    newest.rename(newest.with_name("model-00001-of-00002.safetensors"))
    step, warnings = step_and_warnings(tmp_path)
    assert step == 2 and "model.safetensors.index.json" in warnings


@pytest.mark.parametrize("name", ["3.npz", "last.npz"])
def test_damage_is_reported_where_the_steps_decide(name, tmp_path):
    run_of(tmp_path, "{epoch}.npz", (1, 2))
    (tmp_path / name).touch()
    os.utime(tmp_path / name, (1e9, 1e9))
    step, warnings = step_and_warnings(tmp_path)
    assert step == 2 and f"Passed over {name}" in warnings


@pytest.mark.parametrize("has_state_file", [True, False])
@pytest.mark.parametrize("part", [".index", DATA])
def test_only_auto_resume_passes_over_an_incomplete_save(part, has_state_file, tmp_path):
    lost = f"{run_of(tmp_path, 'cp-{epoch}')}{part}"
    os.remove(lost)
    if not has_state_file:
        os.remove(tmp_path / "checkpoint")
    with pytest.raises(SessInitError, match=re.escape(lost)):
        open_weights(tmp_path)
    with pytest.raises(SessInitError, match=re.escape(lost)):
        best_checkpoint(tmp_path, "cp-{epoch}", by="epoch")
    assert best_checkpoint(tmp_path, "cp-{epoch}", by="epoch", mode="min") == str(tmp_path / "cp-1")


def test_a_saved_model_without_its_graph_is_still_the_newest(tmp_path):
    run_of(tmp_path, "ep{epoch}/variables/variables")
    os.remove(tmp_path / "ep3/saved_model.pb")
    assert resumed_from(tmp_path) == get_checkpoint_path(tmp_path) == str(tmp_path / "ep3/variables/variables")


def test_saves_that_the_state_file_does_not_lead_to_are_not_called_damaged(tmp_path):
    os.remove(f"{run_of(tmp_path, 'net_v2.{epoch}')}{DATA}")
    with pytest.raises(SessInitError, match=r"does not lead to net_v2\.2, net_v2\.1.*shard is missing.*pattern="):
        newest_whole(str(tmp_path), None)
    assert step_and_warnings(tmp_path, "net_v2.{epoch}")[0] == 2


def test_smart_init_names_the_subfolders_that_hold_weights(tmp_path):
    run_of(tmp_path, "ep{epoch}/model.npz", (9, 10))
    (tmp_path / "logs").mkdir()
    with pytest.raises(SessInitError, match=r"subfolders: ep10, ep9\. Pass one, such as .*ep10\. AutoResume"):
        open_weights(tmp_path)
