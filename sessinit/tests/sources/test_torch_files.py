"""PyTorch's files, which are read without PyTorch."""

import numpy as np

from sessinit import load_checkpoint_vars
from sessinit.tests.helpers import assert_close, assert_same, noise


def test_lazy_and_quantised_tensors_read_as_torch_reads_them(torch, tmp_path):
    z, w = torch.tensor([1 + 2j, 3 - 4j]), torch.tensor(noise(2, 3))
    by_channel = torch.quantize_per_channel(w, torch.tensor([0.01, 0.02]), torch.tensor([1, -2]), 0, torch.qint8)
    saved = {"conj": z.conj(), "neg": z.clone().conj().imag, "q": torch.quantize_per_tensor(w, 0.01, 3, torch.quint8)}
    saved |= {"by_channel": by_channel, "keys": dict.fromkeys(np.arange(2), w)}
    torch.save({**saved, "packed": torch.quantize_per_tensor(w, 1, 0, torch.quint4x2)}, tmp_path / "m.pt")
    expected = [np.conj(z.numpy()), [-2, 4], saved["q"].dequantize(), by_channel.dequantize(), w, w]
    values = load_checkpoint_vars(tmp_path / "m.pt")
    assert list(values)[-2:] == ["keys/0", "keys/1"]
    assert_same(list(values.values()), expected)


def test_torch_without_checksums(torch, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.tensor(value := noise(32))}, tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_close(load_checkpoint_vars(tmp_path / "m.pt")["w"], value, 0)
