"""ONNX files from onnx's helpers and from PyTorch's exporter, against onnx's own evaluator."""

import numpy as np
import pytest

from sessinit import SessInitError, SmartInit, load_checkpoint_vars, open_weights
from sessinit.tests.helpers import assert_close, assert_same, noise, refused

onnx = pytest.importorskip("onnx")
helper, tensor_of, node = onnx.helper, onnx.numpy_helper.from_array, onnx.helper.make_node


def write(folder, nodes, stored, **more):
    tensors = [
        value if isinstance(value, onnx.TensorProto) else tensor_of(value, name) for name, value in stored.items()
    ]
    inputs, outputs = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph(nodes, "graph", inputs, outputs, tensors, **more)
    onnx.save(helper.make_model(graph, producer_name="pytorch"), folder / "m.onnx")
    return folder / "m.onnx"


def evaluate(path, x):
    return pytest.importorskip("onnx.reference").ReferenceEvaluator(str(path)).run(None, {"x": x})[0]


def dense(keras):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False, name="fc")])


def codes(dtype, *shape):
    return np.random.default_rng(len(shape)).integers(0, 8, shape).astype(dtype) - np.array(dtype[0] == "i", dtype)


LINEAR = {
    "MatMul": lambda w: [node("MatMul", ["x", w], ["y"])],
    "Gemm": lambda w: [node("Gemm", ["x", w], ["y"])],
    "transposed Gemm": lambda w: [node("Gemm", ["x", w], ["y"], transB=1)],
    "Transpose": lambda w: [node("Transpose", [w], ["t"]), node("MatMul", ["x", "t"], ["y"])],
    "from the left": lambda w: [node("Gemm", [w, "x"], ["t"], transB=1), node("Transpose", ["t"], ["y"])],
}


@pytest.mark.parametrize("name", ["fc.weight", "fc/kernel"])
@pytest.mark.parametrize("operator", LINEAR)
def test_the_operator_gives_the_layout(tmp_path, keras, operator, name):
    path, model, x = write(tmp_path, LINEAR[operator](name), {name: noise(4, 4)}), dense(keras), noise(2, 4)
    report = SmartInit(path, strict=True).init(model)
    assert_close(model(x), evaluate(path, x), 1e-5)
    SmartInit(path, mapping=report.mapping).init(again := dense(keras))
    assert_same(again.get_weights(), model.get_weights())


@pytest.mark.parametrize("name", ["conv.weight", "conv/kernel"])
def test_a_convolution_whose_axes_are_all_alike(tmp_path, keras, name):
    path, x = write(tmp_path, [node("Conv", ["x", name], ["y"])], {name: noise(2, 2, 2)}), noise(1, 5, 2)
    model = keras.Sequential([keras.Input((5, 2)), keras.layers.Conv1D(2, 2, use_bias=False, name="conv")])
    SmartInit(path, strict=True).init(model)
    assert_close(model(x), evaluate(path, x.swapaxes(1, 2)).swapaxes(1, 2), 1e-5)


@pytest.mark.parametrize("nodes", [[], [node("Einsum", ["x", "fc.weight"], ["y"], equation="bi,oi->bo")]])
def test_a_layout_that_no_operator_shows_must_be_stated(tmp_path, keras, nodes):
    path, model = write(tmp_path, nodes, {"fc.weight": (weight := noise(4, 4))}), dense(keras)
    with refused(model, "nothing shows its layout"):
        SmartInit(path).init(model)
    SmartInit(path, layout="torch").init(model)
    assert_same(model.get_weights(), [weight.T])


@pytest.mark.filterwarnings("ignore")
def test_what_pytorch_exports_gets_its_names_back(tmp_path, keras, torch):
    nn, layers = torch.nn, keras.layers
    original = nn.Sequential()
    for name, part in {
        "a": nn.Linear(3, 3),
        "b": nn.Linear(3, 3, False),
        "m": nn.LayerNorm(3),
        "n": nn.LayerNorm(3),
    }.items():
        original.add_module(name, part)
    x = noise(1, 4, 3)
    torch.onnx.export(original.eval(), (torch.tensor(x),), tmp_path / "m.onnx", dynamo=False)
    norms = [layers.LayerNormalization(epsilon=1e-5, name=name) for name in "mn"]
    model = keras.Sequential(
        [keras.Input((4, 3)), layers.Dense(3, name="a"), layers.Dense(3, use_bias=False, name="b"), *norms]
    )
    SmartInit(tmp_path / "m.onnx", strict=True).init(model)
    assert_close(model(x), original(torch.tensor(x)).detach().numpy(), 1e-4)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int4", "uint4"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((4,), {}), ((4,), {"axis": 0}), ((4,), {"axis": -1}), ((2, 4), {"axis": 0, "block_size": 3})],
)
def test_dequantize_linear(tmp_path, dtype, shape, attributes):
    kind, wide = getattr(onnx.TensorProto, dtype.upper()), dtype.replace("4", "8")
    stored = {"s": np.abs(noise(*shape)) if shape else np.array(0.5, "float32")}
    for name, value in (("w", codes(wide, 4, 4)), ("z", codes(wide, *shape))):
        stored[name] = helper.make_tensor(name, kind, value.shape, np.ravel(value))
    nodes = [node("DequantizeLinear", ["w", "s", "z"], ["y"], **attributes)]
    values = load_checkpoint_vars(path := write(tmp_path, nodes, stored))
    assert list(values) == ["w"]
    assert_close(values["w"], evaluate(path, noise(1)), 1e-6)


def test_dequantised_codes_keep_their_layout(tmp_path, keras):
    stored, model, x = (
        {"fc.weight_quantized": codes("int8", 4, 4), "fc.weight_scale": noise(4)},
        dense(keras),
        noise(2, 4),
    )
    path = write(tmp_path, [node("DequantizeLinear", list(stored), ["w"]), *LINEAR["MatMul"]("w")], stored)
    SmartInit(path, strict=True).init(model)
    assert_close(model(x), evaluate(path, x), 1e-5)


@pytest.mark.parametrize(
    ("taker", "match"),
    [
        (node("MatMulInteger", ["x", "w"], ["y"]), "MatMulInteger"),
        (node("DequantizeLinear", ["w", "x"], ["y"]), "not stored"),
        (node("DequantizeLinear", ["w", "s"], ["y"], axis=0), "do not fit"),
        (node("Gemm", ["x", "w"], ["y"], alpha=2.0), "multiplies it by 2"),
    ],
)
def test_what_an_operator_changes_in_another_way_is_refused(tmp_path, taker, match):
    with open_weights(write(tmp_path, [taker], {"w": codes("int8", 2, 4), "s": noise(4)})) as weights:
        assert weights["s"].shape == (4,)
        with pytest.raises(SessInitError, match=match):
            weights["w"]


def test_constants_subgraphs_and_sparse_tensors(tmp_path):
    a, b, c = noise(3, 2), noise(3, 2), noise(3, 2)
    branches = {
        f"{way}_branch": helper.make_graph([], way, [], [], [tensor_of(v, "w")])
        for way, v in (("then", b), ("else", c))
    }
    nodes = [node("Constant", [], ["a"], value=tensor_of(a)), node("If", ["x"], ["y"], "if", **branches)]
    nodes += [node("Constant", [], ["floats"], value_floats=[1.0, 2.0]), node("Constant", [], ["axis"], value_int=1)]
    sparse = helper.make_sparse_tensor(
        tensor_of(np.float32([1, 2]), "sparse"), tensor_of(np.int64([[0, 1], [1, 0]])), [2, 2]
    )
    values = load_checkpoint_vars(write(tmp_path, nodes, {}, sparse_initializer=[sparse]))
    assert list(values) == ["sparse", "a", "if/else_branch/w", "if/then_branch/w", "floats"]
    assert_same(list(values.values()), [np.float32([[0, 1], [2, 0]]), a, c, b, np.float32([1, 2])])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int64", "uint64", "bool", "complex64"])
def test_values_in_typed_fields(tmp_path, dtype):
    value = (noise(300, 200) * 40).astype("int64" if "int" in dtype else dtype).astype(dtype)
    stored = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, value.ravel())
    assert_same([load_checkpoint_vars(write(tmp_path, [], {"w": stored}))["w"]], [value])


def test_an_unfinished_download_is_refused(tmp_path):
    path = write(tmp_path, [], {name: noise(1000) for name in "abcd"})
    data = path.read_bytes()
    path.write_bytes(data[:6000].ljust(len(data), b"\0"))
    with pytest.raises(SessInitError, match="unfinished download"):
        open_weights(path)
