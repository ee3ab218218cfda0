"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from sessinit.core.limits import MIB

_WORTH_A_BAR = 64 * MIB


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def bar(title: str, total: int, wanted: bool | None) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the bar by some bytes. Unasked, it shows only where somebody watches."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    if wanted is None and is_open and total >= _WORTH_A_BAR:
        is_shown = _in_notebook() or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
    else:
        is_shown = bool(wanted and is_open and total)
    if not is_shown:
        yield lambda _: None
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # its monitor thread would outlive the load

    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with Bar(total=total, desc=title, leave=False, delay=0 if wanted else 0.25, **units) as shown:
        yield shown.update
