import importlib
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # for sessions and child processes
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # outputs are compared to 1e-5
os.environ.setdefault("TF_XLA_FLAGS", "--tf_xla_enable_xla_devices")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def helpers():
    """Imported late, so that the tests that need no framework run without one."""
    return importlib.import_module("sessinit.tests.helpers")


def pytest_generate_tests(metafunc):
    for name in ("keras", "writer"):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, list(helpers().KERASES), indirect=True)


@pytest.fixture
def keras(request):
    return helpers().KERASES[request.param]


@pytest.fixture
def writer(request):
    """The Keras that saves, where `keras` is the one that loads."""
    return helpers().KERASES[request.param]


@pytest.fixture
def keras3():
    return helpers().KERASES.get("keras3") or pytest.skip("needs Keras 3")


@pytest.fixture
def keras2():
    return helpers().KERASES.get("keras2") or pytest.skip("needs tf_keras")


@pytest.fixture
def snt():
    return pytest.importorskip("sonnet")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not helpers().tf.config.list_physical_devices("GPU"):
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where a GPU is expected, a GPU test that skips has failed."""
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and os.environ.get("SESSINIT_REQUIRE_GPU"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[-1]}, and SESSINIT_REQUIRE_GPU is set"
    return report
