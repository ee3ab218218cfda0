import itertools
import random
import sys
import zlib

import pytest

from sessinit.tests import helpers


@pytest.fixture(autouse=True)
def seeded(request, monkeypatch):
    """Whether an example proves a layer depends on its values, so they must not depend on which tests ran before."""
    seed = zlib.crc32(request.node.name.encode())
    monkeypatch.setattr(helpers, "_seeds", itertools.count(seed))
    random.seed(seed)  # from which Keras seeds its initialisers
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
