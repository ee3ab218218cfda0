"""The switch for everything that uses a private interface only to be faster."""

import os

VARIABLE = "SESSINIT_FAST_PATHS"


def allowed() -> bool:
    return os.environ.get(VARIABLE, "1").lower() not in ("0", "off", "false", "no")
