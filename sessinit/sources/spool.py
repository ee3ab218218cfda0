"""Keeping the results of users' functions, which must run only once, between the check and the write."""

import tempfile

import numpy as np

from sessinit.core import dtypes
from sessinit.core.limits import MIB
from sessinit.sources.files import File, reporting
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Computed, Raw, Tensor

_IN_MEMORY = 16 * MIB


class Spool:
    def __init__(self) -> None:
        self._room = _IN_MEMORY
        self._file: File | None = None

    def keep(self, value: np.ndarray, dtype: str) -> Tensor:
        if value.nbytes <= self._room or dtype == dtypes.STRING:
            self._room -= min(value.nbytes, self._room)
            copy = value.copy()
            return Computed(value.shape, dtype, lambda: copy)
        name = f"a temporary file in {tempfile.gettempdir()}"
        with reporting(name, "written"):
            if self._file is None:
                self._stream = tempfile.TemporaryFile()  # noqa: SIM115
                self._file = File(name, self._stream)
            offset = self._stream.seek(0, 2)
            self._stream.write(dtypes.as_bytes(np.ascontiguousarray(value, dtypes.to_numpy(dtype))))
            self._stream.flush()
        self._file.size = offset + value.nbytes
        return Raw(Span(self._file, offset, value.nbytes, "a transformed value"), value.shape, dtype)

    def close(self) -> None:
        if self._file:
            self._file.close()
