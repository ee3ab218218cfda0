"""GGUF files from the gguf package's writer, with tensors changed as llama.cpp's converter changes them."""

import json

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, load_checkpoint_vars, open_weights, save_checkpoint_vars
from sessinit.cli.main import main
from sessinit.sources.exported.gguf_changes import ARCHITECTURES
from sessinit.tests.helpers import ROOT, assert_close, assert_same, noise, refused

gguf = pytest.importorskip("gguf")
Q, K, QKV, UP, NORM = (f"blk.0.{name}.weight" for name in ("attn_q", "attn_k", "attn_qkv", "ffn_up", "attn_norm"))


def write(folder, architecture, tensors, heads=(4, 2), **options):
    writer = gguf.GGUFWriter(folder / "m.gguf", architecture, **options)
    if heads:
        writer.add_head_count(heads[0])
        writer.add_head_count_kv(heads[1])
    for name, value in tensors.items():
        value, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, value, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))[-1]


def rotary(value):
    """Heads of four rows, whose halves are interleaved."""
    return value[[head + row for head in range(0, len(value), 4) for row in (0, 2, 1, 3)]]


@pytest.mark.parametrize("split", [0, 1])
def test_llama_rows_get_their_order_back(tmp_path, split):
    q, k, v, bias = noise(16, 6), noise(8, 6), noise(8, 6), noise(16)
    stored = {Q: rotary(q), K: rotary(k), "blk.0.attn_q.bias": rotary(bias), UP: v}
    stored[QKV] = np.vstack([rotary(q), rotary(k), v])
    values = load_checkpoint_vars(write(tmp_path, "llama", stored, split_max_tensors=split))
    assert_same(list(values.values()), [q, k, bias, v, np.vstack([q, k, v])])


def test_quantised_rows_go_into_a_dense_layer(tmp_path, keras):
    kind = gguf.GGMLQuantizationType.Q8_0
    codes = gguf.quantize(noise(16, 32), kind)
    path = write(tmp_path, "llama", {Q: (rotary(codes), kind)})
    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(16, use_bias=False, name="query")])
    report = SmartInit(path, rename={r"blk\.0\.attn_q": "query"}, strict=True).init(model)
    assert_same(model.get_weights(), [gguf.dequantize(codes, kind).T])
    assert not report.warnings and "rotary" in report.notes[0]


def test_fused_heads_are_grouped_again(tmp_path):
    original = noise(2, 4, 3, 5)  # two groups of two queries, a key and a value
    stored = np.vstack([original[:, part].reshape(-1, 5) for part in (slice(2), 2, 3)])
    assert_same([load_checkpoint_vars(write(tmp_path, "falcon", {QKV: stored}))[QKV]], [original.reshape(-1, 5)])


@pytest.mark.parametrize(("architecture", "added"), [("gemma2", 1), ("qwen3", 0)])
def test_norms_lose_the_one_that_was_added(tmp_path, architecture, added):
    norm, q = noise(8), noise(16, 8)
    values = load_checkpoint_vars(write(tmp_path, architecture, {NORM: norm + added, Q: q}))
    assert_close(values[NORM], norm, 1e-6)
    assert_same([values[Q]], [q])


def test_second_scales_are_multiplied_in(tmp_path):
    kind, experts = gguf.GGMLQuantizationType.NVFP4, noise(2, 3, 4)
    codes = np.random.default_rng(0).integers(0x10, 0x40, (3, 36), dtype="uint8")
    stored = {UP: (codes, kind), "blk.0.ffn_up.scale": np.float32([0.25]), "blk.0.ffn_up.input_scale": noise(1)}
    stored |= {"blk.0.ffn_up_exps.weight": experts, "blk.0.ffn_up_exps.scale": np.float32([2, 4])}
    values = load_checkpoint_vars(write(tmp_path, "qwen3moe", stored))
    assert_same(list(values.values()), [gguf.dequantize(codes, kind) / 4, experts * np.float32([[[2]], [[4]]])])


@pytest.mark.parametrize(("architecture", "heads"), [("deepseek", (4, 2)), ("llama", None), ("llama", (3, 3))])
def test_what_cannot_be_undone_is_refused_by_name(tmp_path, architecture, heads):
    stored = {Q: noise(16, 6), UP: noise(16, 6)}
    path, model = write(tmp_path, architecture, stored, heads), {name: tf.Variable(noise(16, 6)) for name in stored}
    with refused(model, "attn_q"):
        SmartInit(path).init(model)
    SmartInit(path, ignore="*attn_q*").init(model)
    assert_same([model[UP].numpy()], [stored[UP]])


def test_whoever_reads_a_whole_file_has_a_way_past_a_refused_tensor(tmp_path, capsys):
    (tmp_path / "b").mkdir()
    stored, output = {Q: noise(16, 6), UP: noise(16, 6)}, str(tmp_path / "out.safetensors")
    a, b = (
        str(write(tmp_path, "deepseek", stored)),
        str(write(tmp_path / "b", "deepseek", {**stored, UP: noise(16, 6)})),
    )
    with pytest.raises(SessInitError, match=r"attn_q.*by name from open_weights"):
        load_checkpoint_vars(a)
    with open_weights(a) as weights:
        assert_same([weights[UP]], [stored[UP]])
        with pytest.raises(SessInitError, match=r"attn_q.*convert. with --ignore"):
            save_checkpoint_vars(weights, output)
    for command, way_out, mended in (
        (["convert", a, output], "--ignore", ["--ignore", Q]),
        (["ls", "--stats", a], "PATTERN", [UP]),
    ):
        assert main(command) == 2 and way_out in capsys.readouterr().err
        assert main([*command, *mended]) == 0
    capsys.readouterr()
    assert main(["diff", a, b, "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [[item["name"] for item in found[key]] for key in ("values", "not_compared")] == [[UP], [Q]]
    assert main(["diff", a, a]) == 1 and "--ignore" in capsys.readouterr().out
    assert main(["diff", a, a, "--ignore", Q]) == 0


@pytest.mark.parametrize("bare_first", [False, True])
def test_any_part_stands_for_the_whole(tmp_path, bare_first):
    stored = {name: noise(3) for name in "abc"}
    last = write(tmp_path, "qwen2", stored, split_max_tensors=1, small_first_shard=bare_first)
    for path in tmp_path.iterdir():
        assert_same(list(load_checkpoint_vars(path).values()), list(stored.values()))
    renamed = last.rename(tmp_path / "other.gguf")
    with pytest.raises(SessInitError, match=f"{last.name} is missing"):
        open_weights(min(tmp_path.iterdir()))
    with pytest.raises(SessInitError, match="does not lead to the others"):
        open_weights(renamed)


def test_no_flipped_bit_in_the_list_of_tensors_changes_a_value(tmp_path):
    stored = {"first": noise(64, 64), "second": noise(64)}
    path = write(tmp_path, "test", stored, None)
    sound = path.read_bytes()
    for position in [*range(8, 24), *range(sound.index(b"first") - 8, sound.index(b"second") + 30)]:
        for bit in (1, 32):
            path.write_bytes(sound[:position] + bytes([sound[position] ^ bit]) + sound[position + 1 :])
            try:
                values = load_checkpoint_vars(path)
            except SessInitError:
                continue
            assert_same(list(values.values()), list(stored.values()))


def test_the_manual_lists_the_checked_architectures():
    section = (ROOT / "docs/formats.md").read_text().partition("\n## GGUF")[2].partition("\n## ")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    assert {name.strip(" `") for cell in cells for name in cell.split(",")} == set(ARCHITECTURES)


@pytest.mark.parametrize(("architecture", "name"), [("falcon-h1", "blk.0.ffn_down.weight"), ("new", "mm.0.weight")])
def test_rescaled_and_unknown_tensors_of_unchecked_architectures(tmp_path, architecture, name):
    path = write(tmp_path, architecture, {UP: noise(4, 6), name: noise(4, 6)})
    with refused(model := {name: tf.Variable(noise(4, 6))}, architecture):
        SmartInit(path).init(model)


def test_the_rows_of_an_adapter_get_their_order_back(tmp_path):
    stored = {f"{Q}.lora_a": (down := noise(2, 6)), f"{Q}.lora_b": rotary(up := noise(16, 2))}
    assert_same(list(load_checkpoint_vars(write(tmp_path, "llama", stored)).values()), [down, up])
    with pytest.raises(SessInitError, match="number of heads"):  # which convert_lora_to_gguf.py leaves out
        load_checkpoint_vars(write(tmp_path, "llama", stored, None))
