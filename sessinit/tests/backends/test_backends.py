"""Keras 3 on each back end. Keras chooses one as it is imported, so each runs the table in a process of its own.

Without TensorFlow, run this file with --noconftest.
"""

import importlib.metadata
import importlib.util
import os
import pathlib
import socket
import subprocess
import sys

import pytest

PROGRAMS = pathlib.Path(__file__).parents[1] / "programs"
BACKENDS = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
pytestmark = pytest.mark.skipif(importlib.metadata.version("keras") < "3", reason="needs Keras 3")


def run_cases(backend, folder, *options):
    command = [sys.executable, PROGRAMS / "backend_cases.py", folder, *options]
    result = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend}, capture_output=True, text=True)
    assert result.returncode == 0, f"On {backend}:\n{result.stdout}\n{result.stderr[-3000:]}"


def test_the_table_of_cases(tmp_path):
    for backend in BACKENDS:  # each reads the files and the runs of those before it
        run_cases(backend, tmp_path)


@pytest.mark.gpu
def test_the_table_of_cases_on_a_gpu(tmp_path):
    run_cases(os.environ.get("KERAS_BACKEND", BACKENDS[0]), tmp_path, "--gpu")


@pytest.mark.skipif("jax" not in BACKENDS, reason="needs JAX")
def test_two_jax_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, PROGRAMS / "jax_host.py", tmp_path, port]
    hosts = [subprocess.Popen([*command, index], stderr=subprocess.PIPE, text=True) for index in "01"]
    try:
        errors = [host.communicate(timeout=300)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], "\n".join(errors)
