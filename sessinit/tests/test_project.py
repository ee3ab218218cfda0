"""The docs' code runs, the docs name the public interface, and imports run one way."""

import ast
import doctest
import inspect
import io
import os
import pathlib
import re
import shlex
import tokenize

import numpy as np
import pytest
import tensorflow as tf

import sessinit
from sessinit.cli.main import main
from sessinit.core.warnings import Warn
from sessinit.tests.helpers import KERASES, ROOT, python
from sessinit.tests.models import stack

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
LAYERS = [
    "core",
    "conventions",
    "sources",
    "transforms",
    "mappings",
    "matching",
    "decoding",
    "structures",
    "planning",
    "advice",
    "backends",
    "derived",
    "report",
    "loading",
    "originals",
    "porting",
    "resuming",
    "trainers",
    "strategies",
    "cli",
]


def run_page(page, namespace):
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if "import torch" in code:
            pytest.importorskip("torch")
        exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("pretrained.npz", **{"body/bias": np.ones(3, "f4")})
    model = stack(next(iter(KERASES.values())), "body", "head")
    model.compile("adam", "mse")
    run_page(page, {"model": model, "x": np.ones((2, 3)), "y": np.ones((2, 3))})


def test_the_docs_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/resuming.md", {})
    commands = re.findall(r"^sessinit (.*)", (ROOT / "docs/command-line.md").read_text(), re.MULTILINE)
    assert [main(shlex.split(command, comments=True)) for command in commands] == [0, 1, 0, 0, 0]


def test_links_between_the_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), (page.name, path, anchor)


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/pytorch.md").read_text()
    assert not [
        name for name in sessinit.__all__ + sessinit.transforms.__all__ if not re.search(rf"[`.]{name}\b", text)
    ]


@pytest.mark.parametrize("package", LAYERS)
def test_imports_run_one_way(package):
    nodes = [
        node for file in (ROOT / "sessinit" / package).rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    used = {module.split(".")[1] for module in modules if module.startswith("sessinit.")}
    assert used <= set(LAYERS[: LAYERS.index(package) + 1])


def test_only_backends_imports_a_framework():
    """Apart from it, TensorFlow serves as a file system."""
    frameworks = {"tensorflow", "keras", "tf_keras", "jax", "torch"}
    allowed = ("backends/", "sources/remote/gfile.py")
    for file in (file for package in LAYERS for file in (ROOT / "sessinit" / package).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        if not file.relative_to(ROOT / "sessinit").as_posix().startswith(allowed):
            assert not frameworks & {module.partition(".")[0] for module in modules}, file


@pytest.mark.parametrize("package", ["core", "matching", "planning", "loading", "porting"])
def test_the_engine_names_no_library(package):
    """Its code asks the other packages. Only what people read may name one: comments, docstrings and sentences."""
    library = re.compile(r"keras|torch|tensorflow|jax|flax|onnx|gguf|theano|sonnet|^tf$|ATTRIBUTES/", re.IGNORECASE)
    found = []
    for file in (ROOT / "sessinit" / package).rglob("*.py"):
        for token in tokenize.generate_tokens(io.StringIO(file.read_text()).readline):
            is_word = token.type == tokenize.STRING and token.string.count(" ") < 2
            if (token.type == tokenize.NAME or is_word) and library.search(token.string):
                found.append(f"{file.name}:{token.start[0]} {token.string}")
    assert not found


def test_the_matchers_are_tested_without_any_framework():
    block = "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'torch', 'jax']))"
    files = [next(ROOT.glob(f"sessinit/tests/*/test_{name}.py")) for name in ("alignment", "chooser", "matchers")]
    python("-c", f"{block}; import pytest, sessinit.advice.hints; sys.exit(pytest.main(sys.argv[1:]))", *files)


def test_the_architecture_names_real_files_and_each_class_that_packages_share():
    text = (ROOT / "docs/architecture.md").read_text()
    assert not [path for path in re.findall(r"`(\w+/[\w/]+\.py)`", text) if not (ROOT / "sessinit" / path).exists()]
    classes, shared = set(), set()
    for package in LAYERS:
        for file in (ROOT / "sessinit" / package).rglob("*.py"):
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ClassDef) and "tag = " not in ast.unparse(node):  # conversions have one row
                    classes.add((module, node.name))
                elif isinstance(node, ast.ImportFrom) and not node.module.startswith(f"sessinit.{package}"):
                    shared.update((node.module, alias.name) for alias in node.names)
    assert len(classes & shared) > 50
    assert not {name for _, name in classes & shared if f"`{name}`" not in text.partition("## Glossary")[2]}


def test_only_the_table_makes_warnings():
    """mypy holds that for reports. This holds it for the log, and finds rows that nothing uses."""
    files = [file for package in LAYERS for file in (ROOT / "sessinit" / package).rglob("*.py")]
    texts = {file.relative_to(ROOT / "sessinit").as_posix(): file.read_text() for file in files}
    assert {name for name, text in texts.items() if re.search(r"logger\.warning|WarningText\(", text)} == {
        "core/warnings.py"
    }
    assert set(re.findall(r"Warn\.(\w+)", "".join(texts.values()))) == set(Warn.__members__)


METHODS = ["init", "plan", "build", "deferred", "as_callback", "as_init_fn", "as_hook"]
PUBLIC = {
    **{name: getattr(sessinit, name) for name in sessinit.__all__ if name != "transforms"},
    **{name: getattr(sessinit.transforms, name) for name in sessinit.transforms.__all__},
    **{name: getattr(sessinit.SessionInit, name) for name in METHODS},
}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_docstring_names_its_arguments_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras, text = next(iter(KERASES.values())), inspect.getdoc(PUBLIC[name])
    if name not in ("Report", "Comparison", "SessInitError"):  # which nobody makes by hand
        assert not [
            argument for argument in inspect.signature(PUBLIC[name]).parameters if argument not in text + "self"
        ]
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="fc")])
    known = {**vars(sessinit), "np": np, "tf": tf, "os": os, "pathlib": pathlib, "keras": keras, "model": model}
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, known, name, None, None))
    assert result.attempted and not result.failed
