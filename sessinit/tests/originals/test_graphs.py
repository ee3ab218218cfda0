"""Ports from files that carry their graph, each checked on another input against what wrote the file."""

import contextlib
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from sessinit import PortFrom, SessInitError, SmartInit, compare
from sessinit.tests.helpers import KERASES, assert_same, noise, randomise, v1, values_of

L = keras.layers


def centred(*shape):
    return noise(*shape) - 0.5


def assert_computes(model, x, expected):
    np.testing.assert_allclose(np.asarray(model(x)), expected, atol=1e-4 * np.abs(expected).max())


def assert_replays(report, path, model):
    ported = values_of(model)
    SmartInit(path, mapping=report.mapping).init(randomise(model))
    assert not report.missing
    assert_same(values_of(model), ported)


def variable(*shape, positive=False):
    return v1.Variable(noise(*shape) if positive else centred(*shape))


@contextlib.contextmanager
def new_session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def freeze(session, path, *outputs):
    session.run(v1.global_variables_initializer())
    graph_def = v1.graph_util.convert_variables_to_constants(session, session.graph_def, list(outputs))
    path.write_bytes(graph_def.SerializeToString())
    return path


def small_net(normed=True, library=keras):
    layers = library.layers
    norm = [layers.BatchNormalization(epsilon=1e-3)] if normed else []
    body = [layers.Conv2D(4, 3, use_bias=not normed), *norm, layers.ReLU(), layers.Flatten(), layers.Dense(3)]
    return library.Sequential([library.Input((5, 5, 2)), *body])


def dense_net():
    return keras.Sequential([keras.Input((4,)), L.Dense(3)])


def training_graph(session):
    """Its norm is chosen by a flag, and it has dropout, labels, an optimizer and a device that is not there."""
    image, rate = v1.placeholder("float32", (None, 5, 5, 2), "image"), v1.placeholder("float32", (), "rate")
    x = tf.nn.conv2d(image, variable(3, 3, 2, 4), 1, "VALID")
    scale, offset, mean, variance = variable(4), variable(4), variable(4), variable(4, positive=True)
    x = tf.cond(
        v1.placeholder_with_default(False, (), "training"),
        lambda: v1.nn.fused_batch_norm(x, scale, offset)[0],
        lambda: v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0],
    )
    x = tf.reshape(tf.nn.dropout(tf.nn.relu(x), rate), (-1, 36))
    logits = tf.add(tf.matmul(x, variable(3, 36), transpose_b=True), variable(3), "logits")
    loss = tf.reduce_mean((logits - v1.placeholder("float32", (None, 3), "labels")) ** 2)
    v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    session.run(v1.global_variables_initializer())


@contextlib.contextmanager
def as_in_tensorflow_1():
    v1.disable_control_flow_v2()
    v1.disable_resource_variables()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()
        v1.enable_resource_variables()


@pytest.mark.parametrize("style", [as_in_tensorflow_1, contextlib.nullcontext])
def test_a_checkpoint_with_its_meta_and_its_session(style, tmp_path):
    x, other, live, model = centred(2, 5, 5, 2), centred(2, 5, 5, 2), small_net(), small_net()
    feed = {"image": x, "rate:0": 0.0}
    session = v1.Session(graph=tf.Graph())
    with style(), session.graph.as_default():
        training_graph(session)
        saver = v1.train.Saver({f"renamed/{v.op.name}": v for v in v1.global_variables()})
        first = saver.save(session, str(tmp_path / "model"), 1)
        expected = session.run("logits:0", {"image:0": other, "rate:0": 0})
        session.run("GradientDescent", {"image:0": x, "rate:0": 0, "labels:0": noise(2, 3)})
        saver.save(session, str(tmp_path / "model"), 2)
        later, before = session.run("logits:0", {"image:0": other, "rate:0": 0}), session.graph_def
        PortFrom(session, feed, outputs="logits").init(live)
    PortFrom(session, feed).init(live)  # the loss would also need labels
    assert session.graph_def == before
    session.close()
    assert_computes(live, other, later)
    meta = v1.MetaGraphDef.FromString((tmp_path / "model-1.meta").read_bytes())
    for node in meta.graph_def.node:
        node.device = "/job:worker/task:3/device:GPU:5"
    (tmp_path / "model-1.meta").write_bytes(meta.SerializeToString())

    report = PortFrom(first + ".index", feed, outputs="logits:0").init(model)
    assert_computes(model, other, expected)
    assert compare(first, model, feed, outputs="logits").ok
    assert not compare(tmp_path, model, feed, outputs="logits").ok
    SmartInit(tmp_path, mapping=report.mapping).init(model)
    assert_computes(model, other, later)

    with pytest.raises(SessInitError, match=r"'image:0' \(None, 5, 5, 2\).*'logits:0' \(None, 3\)") as error:
        PortFrom(first, x).init(model)
    assert f"PortFrom({first!r}, {{'image:0': ..., 'rate:0': ...}}, outputs='logits:0')" in str(error.value)
    with pytest.raises(SessInitError) as error:
        SmartInit(first).init(model)
    assert f"PortFrom({first!r}, inputs)" in str(error.value)
    with pytest.raises(SessInitError, match="also need 'rate:0'"):
        PortFrom(first, {"image": x}, outputs="logits").init(model)
    os.remove(first + ".meta")
    with pytest.raises(SessInitError, match=r"model-1.meta: this file, which would hold the graph, is missing"):
        PortFrom(first, x).init(model)


def many_kinds(library):
    layers, tokens = library.layers, library.Input((6,), dtype="int32")
    x = layers.Conv1D(4, 3, padding="causal", dilation_rate=2)(layers.Embedding(9, 4)(tokens))
    x = layers.PReLU()(layers.GroupNormalization(2, name="groups")(layers.BatchNormalization()(x)))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(layers.Dense(4)(x))
    return library.Model(tokens, layers.Dense(2)(layers.GRU(3)(x)))


@pytest.mark.parametrize("library", KERASES)
def test_a_saved_model_of_either_keras(library, tmp_path):
    original, model = randomise(many_kinds(KERASES[library])), many_kinds(keras)
    original.get_layer("groups").beta.assign(-noise(4))  # only negative inputs show the PReLU's weights
    x, other = np.random.default_rng(0).integers(0, 9, (2, 3, 6), "int32")
    original.export(str(tmp_path))
    report = PortFrom(tmp_path, x).init(model)
    assert_computes(model, other, original(other))
    assert_replays(report, tmp_path, model)


class Hub(tf.Module):
    def __init__(self):
        self.kernel, self.bias = tf.Variable(centred(4, 3)), tf.Variable(centred(3))

    @tf.function
    def __call__(self, x, training=False):
        return tf.nn.dropout(x, 0.5 if training else 0) @ self.kernel + self.bias


def test_signatures_are_chosen_by_their_outputs_and_a_hub_model_needs_none(tmp_path):
    module, x, spec = Hub(), centred(2, 4), tf.TensorSpec((None, 4))
    for training in (True, False):
        module.__call__.get_concrete_function(spec, training)
    tf.saved_model.save(module, str(tmp_path / "hub"), {})
    signatures = {
        "raw": tf.function(lambda x: {"logits": module(x)}).get_concrete_function(spec),
        "soft": tf.function(lambda x: {"scores": tf.nn.softmax(module(x))}).get_concrete_function(spec),
    }
    tf.saved_model.save(module, str(tmp_path / "two"), signatures)
    with pytest.raises(SessInitError, match=r"raw gives 'logits' \(None, 3\); soft gives 'scores'.*outputs='logits'"):
        PortFrom(tmp_path / "two", x).init(dense_net())
    loaded = tf.saved_model.load(str(tmp_path / "two"))
    for original, outputs in ((tmp_path / "hub", None), (tmp_path / "two", "logits"), (loaded, "logits")):
        model = dense_net()
        report = PortFrom(original, x, outputs=outputs).init(model)
        assert_same(values_of(model), [module.kernel.numpy(), module.bias.numpy()])
        assert_replays(report, tmp_path / "two", model)


def cell(kind, features):
    """One step as TensorFlow 1's cells take it, with its state in one tensor."""
    gates = 4 if kind == "lstm" else 2
    kernel, bias, second, its_bias = variable(features + 4, 4 * gates), variable(4 * gates), None, None
    if kind == "gru":
        second, its_bias = variable(features + 4, 4), variable(4)

    def step(x, h, c):
        parts = tf.split(tf.nn.bias_add(tf.concat([x, h], 1) @ kernel, bias), gates, 1)
        if kind == "lstm":
            c = c * tf.sigmoid(parts[2] + 1.0) + tf.sigmoid(parts[0]) * tf.tanh(parts[1])
            return tf.tanh(c) * tf.sigmoid(parts[3]), c
        reset, update = map(tf.sigmoid, parts)
        return update * h + (1 - update) * tf.tanh(tf.concat([x, reset * h], 1) @ second + its_bias), c

    return step


@pytest.mark.parametrize("is_unrolled", [False, True])
def test_the_cells_of_tensorflow_1(is_unrolled, tmp_path):
    x, other = centred(2, 5, 3), centred(2, 5, 3)
    with as_in_tensorflow_1(), new_session() as session:
        steps = tf.transpose(v1.placeholder("float32", (2, 5, 3), "x"), (1, 0, 2))
        lstm, gru, state = cell("lstm", 3), cell("gru", 4), (tf.zeros((2, 4)),) * 3

        def step(state, x):
            h, c = lstm(x, *state[:2])
            return h, c, gru(h, state[2], None)[0]

        for each in tf.unstack(steps) if is_unrolled else ():
            state = step(state, each)
        tf.identity((state if is_unrolled else tf.foldl(step, steps, state))[2], "y")
        path = freeze(session, tmp_path / "frozen.pb", "y")
        expected = session.run("y:0", {"x:0": other})
    model = keras.Sequential([keras.Input((5, 3)), L.LSTM(4, return_sequences=True), L.GRU(4, reset_after=False)])
    report = PortFrom(path, x).init(model)
    assert_computes(model, other, expected)
    assert_replays(report, path, model)
    with pytest.raises(SessInitError, match=r"fixed batch size of 2.*\(2, 5, 3\)"):
        PortFrom(path, centred(3, 5, 3)).init(model)


@pytest.mark.parametrize(("kind", "layer", "options"), [("lstm", L.LSTM, {}), ("gru", L.GRU, {"reset_after": False})])
def test_stacked_cells_of_which_one_takes_a_single_step(kind, layer, options, tmp_path):
    """The last output of static_bidirectional_rnn needs only the first backward step."""
    x, other = centred(2, 3, 4), centred(2, 3, 4)

    def unrolled(steps):
        step, state = cell(kind, 4), (tf.zeros((2, 4)),) * 2
        return [(state := step(each, *state))[0] for each in steps]

    with as_in_tensorflow_1(), new_session() as session:
        steps = unrolled(tf.unstack(v1.placeholder("float32", (2, 3, 4), "x"), axis=1))
        tf.concat([unrolled(steps)[-1], unrolled(steps[::-1])[0]], 1, "y")
        path = freeze(session, tmp_path / "frozen.pb", "y")
        expected = session.run("y:0", {"x:0": other})
    first, second = (layer(4, return_sequences=True, **options) for _ in range(2))
    model = keras.Sequential([keras.Input((3, 4)), first, L.Bidirectional(second), L.Lambda(lambda x: x[:, -1])])
    PortFrom(path, x).init(model)
    assert_computes(model, other, expected)


def test_a_twin_that_has_its_norm_folded(tmp_path):
    original, model, x = randomise(small_net()), small_net(normed=False), centred(2, 5, 5, 2)
    original.export(str(tmp_path))
    for given in (original, tmp_path):
        report = PortFrom(given, x).init(randomise(model))
        assert_computes(model, x + 1, original(x + 1))
    assert_replays(report, tmp_path, model)


def write(x, path):
    with tf.control_dependencies([tf.io.write_file(path, "written")]):
        return tf.identity(x)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (write, "need WriteFile"),
        (lambda x, path: tf.function(write)(x, path), "need WriteFile"),
        (
            lambda x, path: tf.while_loop(lambda _: True, lambda x: [write(x, path)], [x], maximum_iterations=1)[0],
            "need WriteFile",
        ),
        (lambda x, path: x + tf.strings.to_number(tf.io.read_file(path)), "ReadFile"),
        (lambda x, path: tf.numpy_function(lambda x: os.mkdir(path) or x, [x], tf.float32), "need PyFunc"),
        (lambda x, path: tf.quantization.fake_quant_with_min_max_args(x), "quantised values, in FakeQuant"),
        (lambda x, path: tf.tanh(x, "custom"), "custom operator Unheard"),
    ],
)
def test_files_stay_data(step, message, tmp_path):
    x, model, path = centred(2, 4), dense_net(), tmp_path / "graph.pb"
    with tf.Graph().as_default() as graph:
        logits = tf.add(v1.placeholder("float32", (None, 4)) @ centred(4, 3), centred(3), "logits")
        tf.identity(step(logits, str(tmp_path / "trace")), "y")
    graph_def = graph.as_graph_def()
    for node in graph_def.node:
        node.op = "Unheard" if node.name == "custom" else node.op
    path.write_bytes(graph_def.SerializeToString())
    before = values_of(model)
    with pytest.raises(SessInitError, match=message):
        PortFrom(path, x, outputs="y").init(model)
    assert_same(values_of(model), before)
    assert len(PortFrom(path, x, outputs="logits").init(model).loaded) == 2
    assert os.listdir(tmp_path) == ["graph.pb"]


def test_a_file_without_a_graph_is_refused(tmp_path):
    np.savez(tmp_path / "weights.npz", kernel=centred(4, 3))
    with pytest.raises(SessInitError, match="format npz holds no graph"):
        PortFrom(tmp_path / "weights.npz", centred(2, 4)).init(dense_net())


@pytest.fixture
def onnx():
    pytest.importorskip("onnxruntime")
    return pytest.importorskip("onnx")


@pytest.fixture
def torch(onnx):
    return pytest.importorskip("torch")


def exported(torch, module, x, path):
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.tensor(noise(*tensor.shape) - 0.5 * (tensor.ndim > 1)))
    torch.onnx.export(module.eval(), (torch.tensor(x),), str(path), dynamo=False, opset_version=14)
    return lambda x: module(torch.tensor(x)).detach().numpy()


def test_a_folded_norm_is_left_in_inference_mode(torch, tmp_path):
    nn, path, x, model = torch.nn, tmp_path / "net.onnx", centred(2, 2, 5, 5), small_net()
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))
    run = exported(torch, module, x, path)
    assert PortFrom(path, x).plan(model).ok
    assert model.layers[1].trainable
    report = PortFrom(path, x).init(model)
    assert "trainable=False" in " ".join(report.notes)
    assert_replays(report, path, model)
    replayed, from_torch = small_net(), small_net()
    SmartInit(path, mapping=report.mapping).init(replayed)
    PortFrom(nn.Sequential(nn.utils.fuse_conv_bn_eval(*module[:2]), *module[2:]), x).init(from_torch)
    for each in (model, replayed, from_torch):
        assert [layer.trainable for layer in each.layers] == [True, False, True, True, True]
        assert_computes(lambda x, each=each: each(x, training=True), np.moveaxis(x + 1, 1, -1), run(x + 1))


def test_what_the_onnx_exporter_packs_and_writes_out(torch, tmp_path):
    nn, path = torch.nn, tmp_path / "net.onnx"

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.groups = nn.Embedding(9, 4), nn.GroupNorm(2, 4)
            self.block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
            self.lstm, self.gru = nn.LSTM(4, 3, batch_first=True, bidirectional=True), nn.GRU(6, 3, batch_first=True)

        def forward(self, tokens):
            x = self.groups(self.table(tokens).transpose(1, 2)).transpose(1, 2)
            return self.gru(self.lstm(self.block(x))[0])[0]

    tokens = keras.Input((5,), dtype="int64")
    x = L.GroupNormalization(2, epsilon=1e-5)(L.Embedding(9, 4)(tokens))
    x = L.LayerNormalization(epsilon=1e-5)(x + L.MultiHeadAttention(2, 2)(x, x))
    x = L.LayerNormalization(epsilon=1e-5)(x + L.Dense(4)(L.Dense(4, "relu")(x)))
    model = keras.Model(tokens, L.GRU(3, return_sequences=True)(L.Bidirectional(L.LSTM(3, return_sequences=True))(x)))
    example, other = np.random.default_rng(0).integers(0, 9, (2, 2, 5))
    run = exported(torch, Net(), example, path)
    report = PortFrom(path, example).init(model)
    assert_computes(model, other, run(other))
    assert_replays(report, path, model)


def save_onnx(onnx, path, nodes, tensors, opset=13, **options):
    helper, stored = onnx.helper, [onnx.numpy_helper.from_array(value, name) for name, value in tensors.items()]
    x, y = (helper.make_tensor_value_info(name, 1, ("batch", size)) for name, size in (("x", 4), ("y", 3)))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("my.ops", 1)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "net", [x], [y], stored), opset_imports=opsets, ir_version=7),
        path,
        **options,
    )
    return path


def test_onnx_weights_that_are_quantised_or_lie_beside_the_graph(onnx, tmp_path):
    node, model = onnx.helper.make_node, dense_net()
    tensors = {"codes": (200 * centred(4, 3)).astype("int8"), "scale": noise(3), "bias": centred(3)}
    nodes = [node("DequantizeLinear", ["codes", "scale"], ["w"]), node("Gemm", ["x", "w", "bias"], ["y"])]
    path = save_onnx(onnx, tmp_path / "net.onnx", nodes, tensors, save_as_external_data=True, size_threshold=0)
    report = PortFrom(path, centred(2, 4)).init(model)
    assert_same(values_of(model), [tensors["codes"] * tensors["scale"], tensors["bias"]])
    assert_replays(report, path, model)


def test_an_old_opset_with_equal_tensors(onnx, tmp_path):
    node, kernel = onnx.helper.make_node, centred(4, 3)
    nodes = [node("Gemm", ["x", name, "bias"], [f"{name}x"], broadcast=1) for name in "ab"]
    nodes += [node("Tanh", ["ax"], ["gate"]), node("Mul", ["gate", "bx"], ["y"])]
    path = save_onnx(onnx, tmp_path / "net.onnx", nodes, {"a": kernel, "b": kernel, "bias": centred(3)}, 6)
    x = keras.Input((4,))
    model = keras.Model(x, L.Dense(3, name="value")(x) * L.Dense(3, "tanh", name="gate")(x))
    loaded = PortFrom(path, centred(2, 4)).init(model).loaded
    assert (loaded["gate/kernel"].entry, loaded["value/kernel"].entry) == ("a", "b")


@pytest.mark.parametrize(
    ("operator", "domain", "message"),
    [
        ("DynamicQuantizeLinear", "", "quantised values, in DynamicQuantizeLinear"),
        ("Mine", "my.ops", "custom operator my.ops.Mine"),
        ("EPContext", "com.microsoft", "need com.microsoft.EPContext, which a port does not run"),
    ],
)
def test_onnx_operators_are_refused_by_name(onnx, operator, domain, message, tmp_path):
    nodes = [
        onnx.helper.make_node("MatMul", ["x", "w"], ["h"]),
        onnx.helper.make_node(operator, ["h"], ["y"], domain=domain),
    ]
    with pytest.raises(SessInitError, match=message):
        PortFrom(save_onnx(onnx, tmp_path / "net.onnx", nodes, {"w": centred(4, 3)}), centred(2, 4)).init(dense_net())
