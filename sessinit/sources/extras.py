"""Libraries that only some users need."""

import importlib
from types import ModuleType

from sessinit.core.errors import file_error


def library(name: str, path: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise file_error(path, f"{what} needs the package {name}", f"Install it with: pip install {name}") from error
