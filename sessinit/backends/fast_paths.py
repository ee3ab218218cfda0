"""The switch for everything that uses a private interface only to be faster."""

import multiprocessing
import os

VARIABLE = "SESSINIT_FAST_PATHS"
_FIRST_PROCESS = os.getpid()  # importing sessinit imports this module


def allowed() -> bool:
    return os.environ.get(VARIABLE, "1").lower() not in ("0", "off", "false", "no")


def is_forked() -> bool:
    """A forked process has TensorFlow's thread pools without their threads, so a large copy there never ends."""
    in_worker = multiprocessing.parent_process() is not None and multiprocessing.get_start_method(True) == "fork"
    return in_worker or os.getpid() != _FIRST_PROCESS
