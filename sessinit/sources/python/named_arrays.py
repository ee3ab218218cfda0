"""The dict that `load_checkpoint_vars` gives for an npz."""

import numpy as np

from sessinit.core.roles import bare


class NamedArrays(dict[str, np.ndarray]):
    """Its keys have no ":0", as in tensorpack, and it also answers to them with it, as they are stored."""

    def _key(self, name: object) -> str:
        is_stored_form = isinstance(name, str) and not super().__contains__(name) and super().__contains__(bare(name))
        return bare(str(name)) if is_stored_form else name  # type: ignore[return-value]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._key(name))

    def __getitem__(self, name: str) -> np.ndarray:
        return super().__getitem__(self._key(name))

    def __setitem__(self, name: str, value: np.ndarray) -> None:
        super().__setitem__(self._key(name), value)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(self._key(name))

    def get(self, name: str, default: object = None) -> object:  # type: ignore[override]
        return super().get(self._key(name), default)

    def pop(self, name: str, *default: object) -> object:  # type: ignore[override]
        return super().pop(self._key(name), *default)
