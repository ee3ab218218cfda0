"""The lock that keeps a second job out of a run folder."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

from sessinit.core.errors import SessInitError, file_error
from sessinit.sources import files

_NAME = ".sessinit.lock"
# A POSIX lock, unlike flock, is not inherited by a data loader's processes, which may outlive a killed job. It does
# not keep out the same process, so this does.
_held: set[str] = set()


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """The system lets go of the lock however the process ends."""
    path = os.path.join(os.path.realpath(folder), _NAME)
    if path in _held:
        raise _in_use(folder)
    with contextlib.ExitStack() as stack:
        _held.add(path)
        stack.callback(_held.remove, path)
        with files.reporting(folder, "locked"):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            try:
                _lock(descriptor)
            except (BlockingIOError, PermissionError):
                raise _in_use(folder) from None
            except OSError as error:  # some network file systems have no locks, as remote folders have none
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
        yield


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _in_use(folder: str) -> SessInitError:
    return file_error(
        folder, "another job is running in it and holds its lock", "Stop that job, or use another folder."
    )
