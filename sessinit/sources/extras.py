"""Libraries that only some users need."""

import importlib
from types import ModuleType

from sessinit.core.errors import file_error


def library(name: str, path: str, what: str, requirement: str = "") -> ModuleType:
    """`requirement`: what pip should be asked for, if more than the name."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        command = f"pip install {requirement or name}"
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise file_error(path, f"{what} needs the package {name}", f"Install it with: {command}") from error
        cause = f"{what} needs the package {name}, which is installed but fails to import ({error!r})"
        raise file_error(path, cause, f"Install a version that suits your other packages: {command}") from error
