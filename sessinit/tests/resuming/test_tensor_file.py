import os

import numpy as np
import pytest

from sessinit import load_checkpoint_vars
from sessinit.sources.saves import tensor_file
from sessinit.sources.spans import crc32c


@pytest.mark.parametrize("refuses_direct_writes", [False, True])
def test_arrays_across_several_blocks(refuses_direct_writes, tmp_path, monkeypatch):
    rng, write, calls = np.random.default_rng(0), os.write, []
    arrays = {"odd": np.arange(3, dtype="i1"), "large": rng.random((1500, 1501)).T, "none": np.ones((0, 2), "f2")}
    arrays["step"], arrays["large"][-1, -1] = np.array(7), np.nan

    def refusing(descriptor, data):
        calls.append(descriptor)
        if len(calls) == 1:
            raise OSError(22, "Invalid argument")
        return write(descriptor, data[:1000001])

    with monkeypatch.context() as patch:
        if refuses_direct_writes:
            patch.setattr(os, "write", refusing)
        listed, with_nan = tensor_file.write(str(tmp_path / "a.safetensors"), arrays)
    stored = load_checkpoint_vars(tmp_path / "a.safetensors")
    assert with_nan == {"large"}
    for name, array in arrays.items():
        np.testing.assert_array_equal(stored[name], array, strict=True)
        assert listed[name]["crc32c"] == crc32c(array.tobytes())
