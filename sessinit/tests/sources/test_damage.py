"""Format by fault, into a session and into Keras: a clear error, and the model untouched."""

import contextlib
import gc
import io
import os
import re
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import sessinit
from sessinit import SessInitError, SmartInit
from sessinit.core import limits
from sessinit.loading import progress
from sessinit.sources.files import File
from sessinit.tests import samples
from sessinit.tests.helpers import KERASES, assert_same, fresh, noise, refused, session_of, v1, values_of
from sessinit.tests.models import stack

LAST = samples.VALUES["b/bias"].tobytes()


@pytest.fixture(scope="module", params=samples.FORMATS)
def sample(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    return request.param, folder, Path(samples.write(request.param, folder)).relative_to(folder)


def holder_of_last_tensor(folder):
    """The file that holds it, and where."""
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        if LAST in (data := file.read_bytes()):
            return file, data.index(LAST)
    with zipfile.ZipFile(folder / "m") as archive:
        return folder / "m", archive.infolist()[-1].header_offset + 120


def damage(folder, fault):
    file, position = holder_of_last_tensor(folder)
    data = bytearray(file.read_bytes())
    if fault == "missing":
        file.unlink()
    elif fault == "flipped bit":
        data[position] ^= 4
        file.write_bytes(data)
    else:
        file.write_bytes(
            data[: {"empty": 0, "cut in half": len(data) // 2, "cut in the last tensor": position + 2}[fault]]
        )
    return file


@pytest.mark.parametrize("fault", [None, "empty", "cut in half", "cut in the last tensor", "missing", "flipped bit"])
@pytest.mark.parametrize("into", ["session", "keras"])
def test_format_by_fault(sample, fault, into, tmp_path):
    format, original, name = sample
    if fault == "flipped bit" and not samples.FORMATS[format][1]:
        pytest.skip("this format has no checksum")
    if into == "session" and format in ("weights.h5", "keras", "sharded keras"):
        rename = {"vars/0": "kernel", "vars/1": "bias"}
    else:
        rename = {r"^.*?(?=[ab]/\w+$)": ""} if into == "session" and format == "object checkpoint" else None
    folder = shutil.copytree(original, tmp_path / "copy")
    culprit = fault and damage(folder, fault)
    model = stack(next(iter(KERASES.values())), "a", "b")
    with session_of(lambda: [v1.Variable(noise(*v.shape), name=n) for n, v in samples.VALUES.items()]) as (
        session,
        made,
    ):
        target, state = (session, lambda: session.run(made)) if into == "session" else (model, lambda: values_of(model))
        expected = state() if fault else list(samples.VALUES.values())
        if fault:
            with pytest.raises(SessInitError, match=culprit.name):
                SmartInit(folder / name, rename=rename, layout="tensorflow").init(target)
        else:
            SmartInit(folder / name, rename=rename, layout="tensorflow", strict=True).init(target)
        assert_same(state(), expected)


@pytest.mark.parametrize("name", ["m", "m.npz"])
def test_every_flipped_bit_is_an_error_or_harmless(name, tmp_path):
    sessinit.save_checkpoint_vars(samples.VALUES, tmp_path / name)
    for file in list(tmp_path.iterdir()):
        data = file.read_bytes()
        for position in range(len(data)):
            file.write_bytes(data[:position] + bytes([data[position] ^ 1 << position % 8]) + data[position + 1 :])
            try:
                np.testing.assert_equal(sessinit.load_checkpoint_vars(tmp_path / name), samples.VALUES)
            except SessInitError as error:
                assert str(tmp_path) in str(error)
        file.write_bytes(data)


@pytest.fixture
def large(tmp_path):
    """Too large to be held, so that it is checked in one pass and written in another."""
    stored = {f"w{index:02d}": noise(1024, 1024) for index in range(24)}
    sessinit.save_checkpoint_vars(stored, tmp_path / "m")
    return stored, fresh(**dict.fromkeys(stored, (1024, 1024))), tmp_path / "m.data-00000-of-00001"


def test_a_flipped_bit_in_the_last_tensor_of_a_large_file(large):
    _, model, data = large
    with open(data, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    with refused(model, f"{data.name}.*checksum of 'w23'"):
        SmartInit(data).init(model)


def open_streams(folder):
    return [
        item
        for item in gc.get_objects()
        if type(item) is io.FileIO and not item.closed and str(folder) in str(item.name)
    ]


@pytest.mark.parametrize("event", ["interrupt", "truncated", "rewritten"])
def test_stopping_midway_says_what_was_written(large, event, monkeypatch):
    _, model, data = large
    before, threads, bar = values_of(model), threading.enumerate(), progress.bar

    def strike(_):
        if event == "interrupt":
            raise KeyboardInterrupt
        with open(data, "r+b") as file:
            file.truncate(60 << 20) if event == "truncated" else file.write(b"new")

    def striking_bar(title, *arguments):
        return contextlib.nullcontext(strike) if title == "Loading" else bar(title, *arguments)

    monkeypatch.setattr(progress, "bar", striking_bar)
    with pytest.raises(
        KeyboardInterrupt if event == "interrupt" else SessInitError, match=r"midway.*written.*w00"
    ) as caught:
        SmartInit(data).init(model)
    changed = [name for name, old in zip(model, before, strict=True) if not np.array_equal(model[name], old)]
    assert caught.value.written == changed and len(changed) < 24
    assert threading.enumerate() == threads and not open_streams(data.parent)


def test_two_threads_load_two_models(large):
    stored, model, data = large
    models = [model, fresh(**dict.fromkeys(stored, (1024, 1024)))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(SmartInit(data).init, models))
    for loaded in models:
        assert_same(values_of(loaded), list(stored.values()))
    assert gc.isenabled()


def test_a_large_load_into_a_session(large):
    stored, _, data = large
    with session_of(lambda: [v1.Variable(tf.zeros((1024, 1024)), name=name) for name in stored]) as (
        session,
        made,
    ):
        SmartInit(data).init(session)
        assert_same(session.run(made), list(stored.values()))


def test_a_bar_shows_only_when_asked_or_watched(large, capsys):
    _, model, data = large
    SmartInit(data).init(model)
    assert capsys.readouterr().err == ""
    SmartInit(data, progress=True).init(model)
    assert "96.0M" in capsys.readouterr().err
    SmartInit(data, progress=False).init(model)
    assert capsys.readouterr().err == ""


def test_every_long_pass_has_a_bar(large, capsys):
    stored, model, data = large
    SmartInit(data, progress=True, transform={"w0*": lambda value: -value}).init(model)
    assert re.search(r"(?s)Transforming.*40.0M.*Checking.*96.0M.*Loading.*96.0M", capsys.readouterr().err)
    SmartInit(data, progress=True, ignore_mismatch=True).init({"w00": tf.Variable(stored["w01"].astype("f2"))})
    assert "Checking values" in capsys.readouterr().err
    with SmartInit(data, progress=True).deferred({"w00": model["w00"]}):
        assert re.search(r"Checking.*96.0M", capsys.readouterr().err)


def test_too_many_entries(sample, monkeypatch):
    _, folder, name = sample
    monkeypatch.setattr(limits, "ENTRIES", 3)
    with pytest.raises(SessInitError, match=r"number of entries is .*past the limit of 3"):
        sessinit.open_weights(folder / name)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read_into = [], File.read_into
    monkeypatch.setattr(
        File, "read_into", lambda file, buffer, at: (sizes.append(len(buffer)), read_into(file, buffer, at))
    )
    return sizes


def test_a_part_of_a_file_is_all_that_is_read(large, bytes_read):
    stored, model, data = large
    SmartInit(data).init({"w07": model["w07"]})
    assert_same([model["w07"].numpy()], [stored["w07"]])
    assert 1 <= sum(bytes_read) / stored["w07"].nbytes < 1.01


def test_threads_share_the_one_checksum_of_a_keras_archive(keras3, tmp_path, bytes_read):
    saved, model = (
        keras3.Sequential([keras3.Input((1024,)), *(keras3.layers.Dense(1024) for _ in range(12))]) for _ in "ab"
    )
    saved.save(tmp_path / "m.keras")
    SmartInit(tmp_path / "m.keras").init(model)
    assert_same(values_of(model), values_of(saved))
    assert sum(bytes_read) < 2.1 * (tmp_path / "m.keras").stat().st_size
