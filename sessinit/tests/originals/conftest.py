from sessinit.tests.porting.conftest import seeded  # noqa: F401
