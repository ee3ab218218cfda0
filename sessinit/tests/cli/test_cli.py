import json
import subprocess
import sys

import numpy as np
import pytest

import sessinit
from sessinit.cli.main import main
from sessinit.tests import samples
from sessinit.tests.helpers import ROOT, noise, python

MAIN = "import sys; from sessinit.cli.main import main; "


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return command


@pytest.mark.parametrize("format", samples.FORMATS)
def test_every_command_on_every_format(format, run, tmp_path):
    path = samples.write(format, tmp_path / "in")
    listed = [entry for entry in run("ls", path, "--stats", "--json")["entries"] if entry["role"] == "weight"]
    assert sorted(entry["max"] for entry in listed) == sorted(value.max() for value in samples.VALUES.values())
    assert "a/" in run("ls", path, "--tree")
    assert ("no checksums" not in run("verify", path)) == samples.FORMATS[format][1]
    run("convert", path, tmp_path / "out.safetensors", "--weights-only")
    assert "No difference in 4" in run("diff", path, tmp_path / "out.safetensors", "--weights-only")


def test_ls_does_not_import_tensorflow(tmp_path):
    paths = [
        str(samples.write(format, tmp_path / format))
        for format in ("object checkpoint", "h5", "npz", "safetensors", "torch")
    ]
    program = MAIN + "print([main(['ls', p]) for p in sys.argv[1:]], {'tensorflow', 'torch'} & set(sys.modules))"
    assert python("-c", program, *paths).stdout.endswith("[0, 0, 0, 0, 0] set()\n")


def test_diff(run, tmp_path):
    same, big = np.float32([np.nan, 1]), 2**60
    np.savez(
        tmp_path / "a",
        **{"old/same": same, "old/moved": [1.0, 2], "old/n": big, "old/shape": noise(2), "old/gone": 1},
    )
    np.savez(tmp_path / "b", same=same, moved=[1.0, 2.5], n=big + 1, shape=noise(3), new=1)
    arguments = ["diff", tmp_path / "a.npz", tmp_path / "b.npz", "--rename", "^old/", ""]
    found = run(*arguments, "--json", status=1)
    assert (found["only_in_a"], found["only_in_b"], found["equal"]) == (["gone"], ["new"], 1)
    assert [(item["name"], item["largest_difference"]) for item in found["values"]] == [
        ("moved", 0.5),
        ("n", 1),
    ]
    assert "(2,) -> (3,)" in run(*arguments, status=1)


def test_convert(run, tmp_path):
    average, source, output = noise(2), tmp_path / "in.npz", tmp_path / "out"
    np.savez(
        source,
        **{
            "t/w": noise(2),
            "t/w/ExponentialMovingAverage": average,
            "t/w/Adam": np.float32([1e9, 0]),
            "global_step": 3,
        },
    )
    run(
        "convert",
        source,
        output,
        "--weights-only",
        "--ema",
        "--dtype",
        "float16",
        "--rename",
        "^t/",
        "",
        "--prefix",
        "p",
    )
    assert "--overwrite" in run("convert", source, output, status=2)
    assert "float16 cannot" in run("convert", source, output, "--overwrite", "--dtype", "float16", status=2)
    np.testing.assert_equal(sessinit.load_checkpoint_vars(output), {"p/w": average.astype("f2")})
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["out", "out.npz", "out.safetensors"])
def test_a_full_disk_leaves_the_old_file_whole(name, tmp_path):
    np.savez(tmp_path / "in.npz", w=noise(1000, 100))
    sessinit.save_checkpoint_vars({"old": 1}, tmp_path / name)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    program = MAIN + "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)); sys.exit(main())"
    result = python("-c", program, "convert", tmp_path / "in.npz", tmp_path / name, "--overwrite", check=False)
    assert result.returncode == 2 and "cannot be written" in result.stderr and "Traceback" not in result.stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_verify_finds_bad_numbers_and_checksums(run, tmp_path):
    sessinit.save_checkpoint_vars({"a": np.float32([np.nan, np.inf, 1]), "b": noise(2)}, tmp_path / "m")
    data = tmp_path / "m.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-4] + bytes(4))
    first, second = run("verify", tmp_path / "m", "--json", status=1)["findings"]
    assert first == {"name": "a", "problem": "1 NaN and 1 infinite"} and "checksum" in second["problem"]


def test_mistakes_and_closed_pipes_give_no_traceback(run, tmp_path):
    assert "no such file" in run("ls", tmp_path / "absent", "--json", status=2)["error"]
    np.savez(tmp_path / "m.npz", **{f"{'x' * 80}{i}": 1 for i in range(3000)})
    assert "not valid" in run("diff", tmp_path, tmp_path, "--rename", "(", "", status=2)
    command = [sys.executable, "-m", "sessinit", "ls", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("before", [[], ["verify", "a.npz"]])
def test_misuse_shows_no_secret(before, capsys):
    with pytest.raises(SystemExit):
        main([*before, "http://me:a/hush@127.0.0.1/m.npz?token=hush"])
    message = capsys.readouterr().err
    assert "127.0.0.1/m.npz" in message and "hush" not in message
