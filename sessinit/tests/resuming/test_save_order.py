"""SmartInit, AutoResume and best_checkpoint agree on a folder's newest save. No framework is needed."""

import os
import random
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
