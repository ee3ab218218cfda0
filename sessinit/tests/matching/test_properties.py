import tempfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import sessinit
from sessinit import SessInitError, SmartInit
from sessinit.core import dtypes
from sessinit.tests.helpers import assert_same, noise, values_of

NUMPY = [
    "bool",
    "float16",
    "float32",
    "float64",
    "complex64",
    "int8",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint64",
]
WRITABLE = {
    "m": [*NUMPY, "bfloat16", "float8_e5m2", "string"],
    "m.npz": NUMPY,
    "m.safetensors": [*NUMPY, "bfloat16", "float8_e4m3fn"],
}
shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)
names = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0:"), min_size=1, max_size=9)


def array_of(shape, dtype):
    if dtype == "string":
        return np.array([b"\0a" * i for i in range(int(np.prod(shape)))], object).reshape(shape)
    return np.asarray(noise(*shape) * 100).astype(dtypes.to_numpy(dtype))


def by_its_own_reader(path, stored):
    if path.endswith(".npz"):
        with np.load(path) as file:
            return {name: file[name + ".npy"] for name in stored}
    if path.endswith(".safetensors"):
        with open(path, "rb") as file:
            found = pytest.importorskip("safetensors").deserialize(file.read())
        return {name: np.frombuffer(item["data"], stored[name].dtype).reshape(item["shape"]) for name, item in found}
    types = [tf.as_dtype(value.dtype) for value in stored.values()]
    tensors = tf.raw_ops.RestoreV2(
        prefix=path, tensor_names=list(stored), shape_and_slices=[""] * len(stored), dtypes=types
    )
    return {name: np.array(tensor.numpy(), stored[name].dtype) for name, tensor in zip(stored, tensors, strict=True)}


@pytest.mark.parametrize("file", WRITABLE)
@given(data=st.data())
def test_anything_round_trips_through_every_writer(file, data):
    described = data.draw(
        st.dictionaries(names, st.tuples(shapes, st.sampled_from(WRITABLE[file])), min_size=1, max_size=5)
    )
    stored = {name: array_of(*description) for name, description in described.items()}
    with tempfile.TemporaryDirectory() as folder:
        sessinit.save_checkpoint_vars(stored, f"{folder}/{file}")
        for read in (
            sessinit.load_checkpoint_vars(f"{folder}/{file}"),
            by_its_own_reader(f"{folder}/{file}", stored),
        ):
            assert {n: (v.dtype, v.shape, v.tolist()) for n, v in read.items()} == {
                n: (v.dtype, v.shape, v.tolist()) for n, v in stored.items()
            }


def test_an_index_of_many_blocks(tmp_path):
    stored = {f"{'long/' * 40}{index}": np.int32(index) for index in range(3000)}
    sessinit.save_checkpoint_vars(stored, tmp_path / "m")
    reader = tf.train.load_checkpoint(str(tmp_path / "m"))
    assert {name: reader.get_tensor(name) for name in stored} == stored == sessinit.load_checkpoint_vars(tmp_path / "m")


@pytest.mark.parametrize(
    ("file", "dtype"), [("m.npz", "bfloat16"), ("m.safetensors", "string"), ("m.safetensors", "complex128")]
)
def test_a_dtype_that_the_format_cannot_hold(file, dtype, tmp_path):
    with pytest.raises(SessInitError, match=f"cannot hold w .{dtype}"):
        sessinit.save_checkpoint_vars({"w": array_of((2,), dtype)}, tmp_path / file)
    assert not list(tmp_path.iterdir())


kinds = st.tuples(st.sampled_from([(2,), (1, 2), (3,)]), st.sampled_from(["float16", "float32", "float64", "int32"]))
few_names = st.sampled_from(["a", "b", "p/a", "step", "a/Adam"])
options = st.fixed_dictionaries(
    {},
    optional={
        "prefix": st.just("p"),
        "ignore": st.sampled_from(["a*", "b"]),
        "rename": st.just({"^b": "a"}),
        "strict": st.just(True),
        "ignore_mismatch": st.just(True),
        "weights_only": st.just(True),
        "transform": st.sampled_from([{"a": lambda value: value * 1e5}, {"b": lambda value: value[7]}]),
    },
)


@settings(max_examples=300)
@given(
    st.dictionaries(few_names, kinds, min_size=1),
    st.lists(st.tuples(st.dictionaries(few_names, kinds, min_size=1), options), min_size=1, max_size=2),
)
def test_plan_predicts_init_and_a_failing_load_changes_nothing(wanted, chain):
    model = {name: tf.Variable(-array_of(*kind), trainable=False) for name, kind in wanted.items()}
    init = SmartInit(
        [SmartInit({n: array_of(*kind) for n, kind in stored.items()}, **given) for stored, given in chain]
    )
    before, planned = values_of(model), init.plan(model)
    assert_same(values_of(model), before)
    try:
        report = init.init(model)
    except SessInitError as error:
        report = error.report
    assert report.to_dict() == {**planned.to_dict(), "applied": planned.ok}
    changed = {name for name, old in zip(model, before, strict=True) if not np.array_equal(model[name], old)}
    assert changed == (set(planned.loaded) if planned.ok else set())
