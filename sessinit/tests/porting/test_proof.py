"""What "the outputs agree" promises: every output is proven, and every pair is a fact."""

import collections
import functools
import os
import signal
import sys

import numpy as np
import pytest

from sessinit import PortFrom, SessInitError, SmartInit, compare
from sessinit.originals.activations import output_error
from sessinit.tests.helpers import KERASES, assert_close, assert_same, noise, refused, values_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
ROWS = noise(4, 6) * 4 - 2


class Heads(nn.Module):
    def __init__(self, pack=lambda mu, logvar: (mu, logvar)):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.mu, self.logvar, self.pack = nn.Linear(6, 8), nn.Linear(8, 3), nn.Linear(8, 3), pack

    def forward(self, x):
        hidden = self.body(x).relu()
        return self.pack(self.mu(hidden), self.logvar(hidden))


def heads(keras, pack=lambda a, b, hidden: [a, b], names=("a", "b"), widths=(3, 3), activation=None):
    x = keras.Input((6,))
    hidden = keras.layers.Dense(8, "relu", name="body")(x)
    first = keras.layers.Dense(widths[0], activation, name=names[0])(hidden)
    return keras.Model(x, pack(first, keras.layers.Dense(widths[1], name=names[1])(hidden), hidden))


def source_of(report, layer):
    return report.loaded[f"{layer}/kernel"].entry.removesuffix(".weight")


def test_outputs_are_paired_by_position(keras):
    original, model = Heads(), heads(keras)
    report = PortFrom(original, ROWS, strict=True).init(model)
    assert (source_of(report, "a"), source_of(report, "b")) == ("mu", "logvar")
    swapped = heads(keras, lambda a, b, hidden: [b, a])
    SmartInit(model).init(swapped)
    comparison = compare(original, swapped, ROWS)
    assert not comparison.ok and "each other's weights" in comparison.cause
    assert compare(original, swapped, ROWS, outputs=[1, "mu"]).ok


def test_names_that_contradict_the_order_of_the_outputs_are_refused(keras):
    swapped = heads(keras, lambda a, b, hidden: [b, a], names=("mu", "log_var"))
    with refused(swapped, "would get the weights of .* although the original also has"):
        PortFrom(Heads(), ROWS).init(swapped)
    assert source_of(PortFrom(Heads(), ROWS, outputs=[1, 0]).init(swapped), "mu") == "mu"
    # Branches that join again are proven by the outputs, whatever their names.
    joined = heads(keras, lambda a, b, hidden: [a - b, a + b], names=("logvar", "mu"))
    report = PortFrom(Heads(lambda mu, logvar: (mu - logvar, mu + logvar)), ROWS).init(joined)
    assert source_of(report, "logvar") == "mu"


def test_it_must_be_clear_which_output_is_left_out(keras):
    original = Heads(lambda mu, logvar: (mu, logvar, mu[:, :2]))
    with refused(model := heads(keras, lambda a, b, hidden: [b, a[:, :2]]), "neither key nor position"):
        PortFrom(original, ROWS).init(model)
    assert source_of(PortFrom(original, ROWS, outputs=[1, 2]).init(model), "b") == "logvar"


def test_outputs_are_paired_by_key(keras):
    original = Heads(
        lambda mu, logvar: {"logvar": logvar, "cache": object(), "mu": mu, "both": torch.cat([mu, logvar])}
    )
    model = heads(keras, lambda a, b, hidden: {"mu": a, "log_var": b})
    report = PortFrom(original, ROWS).init(model)
    assert source_of(report, "a") == "mu" and "not compared: both, cache" in " ".join(report.notes)
    pairs = {
        (output.name, output.counterpart, output.error is None) for output in compare(original, model, ROWS).outputs
    }
    assert pairs == {("mu", "mu", False), ("log_var", "logvar", False), (None, "both", True), (None, "cache", True)}
    with refused(other := heads(keras, lambda a, b, hidden: {"x": a, "y": b}), "neither key nor position.*outputs="):
        PortFrom(original, ROWS).init(other)
    with refused(other, "names 'z', which the original does not compute"):
        PortFrom(original, ROWS, outputs=["mu", "z"]).init(other)
    assert source_of(PortFrom(original, ROWS, outputs=["mu", "logvar"]).init(other), "a") == "mu"


@pytest.mark.parametrize(("count", "depth"), [(10, 1), (3, 3)])
def test_many_heads_of_one_shape(keras, count, depth):
    class Original(nn.ModuleList):
        def forward(self, x):
            results = [head(x) for head in self]
            return [results[0].sigmoid(), *results[:0:-1]]

    def tower(activation):
        layers = [*(keras.layers.Dense(6) for _ in range(depth - 1)), keras.layers.Dense(6, activation)]
        return functools.reduce(lambda value, layer: layer(value), layers, x)

    original = Original(nn.Sequential(*(nn.Linear(6, 6) for _ in range(depth))) for _ in range(count))
    x = keras.Input((6,))
    model = keras.Model(x, [tower(None if index else "sigmoid") for index in range(count)])
    PortFrom(original, ROWS, strict=True).init(model)
    assert_close(np.stack(model(-ROWS)), torch.stack(original(torch.tensor(-ROWS))).detach(), 1e-4)


def test_a_wrong_layer_before_a_new_head_is_named(keras):
    class Original(nn.GRU):
        def forward(self, x):
            return self.fc(super().forward(x)[0])

    def network(gate):
        layers = [
            keras.layers.GRU(4, recurrent_activation=gate, return_sequences=True),
            keras.layers.Dense(2, name="new"),
        ]
        return keras.Sequential([keras.Input((2, 6)), *layers])

    original = Original(6, 4, batch_first=True)
    original.fc = nn.Linear(4, 5)
    port = PortFrom(original, ROWS.reshape(2, 2, 6), ignore="new/*", strict=True)
    assert len(port.init(network("sigmoid")).loaded) == 3
    with refused(model := network("hard_sigmoid"), "gate activation .* hard_sigmoid"):
        port.init(model)


def test_outputs_that_hide_a_difference_prove_nothing(keras):
    original = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 2), nn.Hardtanh())
    original[1].bias.data = torch.tensor([-9.0, 9.0])
    layers = [keras.layers.LayerNormalization(epsilon=0.05), keras.layers.Dense(2), keras.layers.Activation("tanh")]
    original[1].weight.data = torch.tensor(noise(2, 6))
    with refused(model := keras.Sequential([keras.Input((6,)), *layers]), "too poor"):
        PortFrom(original, ROWS).init(model)


def test_a_single_head_is_known_by_its_name(keras):
    model = heads(keras, lambda a, b, hidden: b, names=("mu", "logvar"))
    assert source_of(PortFrom(Heads(), ROWS).init(model), "logvar") == "logvar"


def test_an_inner_value_is_named_and_an_unknown_output_is_refused(keras):
    backbone = heads(keras, lambda a, b, hidden: hidden)
    assert "'the input of mu'; a value within" in " ".join(PortFrom(Heads(), ROWS).init(backbone).notes)
    reshaped = Heads(lambda mu, logvar: (mu, logvar.sigmoid().reshape(2, 6)))
    with refused(model := heads(keras), r"'b' is not compared: it has the shape \(4, 3\)"):
        PortFrom(reshaped, ROWS).init(model)


def test_ignore_excuses_only_what_depends_on_it(keras):
    port = PortFrom(Heads(), ROWS, ignore="b/*", strict=True)
    assert "'b' is not compared: it depends on ignored" in " ".join(port.init(heads(keras, widths=(3, 2))).notes)
    with refused(model := heads(keras, widths=(3, 2), activation="sigmoid"), "applies sigmoid"):
        port.init(model)
    with refused(model := heads(keras, names=("p", "q")), "Nothing can prove .* ignored layer"):
        PortFrom(Heads(), ROWS, ignore="body/*").init(model)


@pytest.mark.parametrize("huge", [-1e4, -1e9, -np.inf, 1e6])
@pytest.mark.parametrize("share", [0.02, 0.9])
def test_the_error_is_not_drowned_by_huge_values(huge, share):
    rng = np.random.default_rng(0)
    logits, mask = rng.normal(size=(2, 100)).astype("f4"), np.where(rng.random(100) < share, huge, 0).astype("f4")
    right = logits[0] + mask
    assert output_error(right * np.float32(1 + 2e-7), right) < 1e-6
    assert output_error(logits[1] + mask, right) > 0.1
    assert output_error(logits[0], right) > 0.9


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(1, 6)), nn.Parameter(torch.zeros(1, 6))
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(torch.cat([self.first, self.second, x]))


def test_equal_tensors_enter_a_mapping_at_their_true_places(keras3):
    class Model(keras3.Model):
        def __init__(self):
            super().__init__()
            self.p, self.q = self.add_weight((1, 6), name="p"), self.add_weight((1, 6), name="q")
            self.head = keras3.layers.Dense(3)

        def call(self, x):
            return self.head(keras3.ops.concatenate([self.q, self.p, x]))

    original, model = Tokens(), Model()
    mapping = PortFrom(original, ROWS, strict=True).init(model).mapping
    assert not original.first.any() and not model.p.numpy().any()
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    SmartInit(original.state_dict(), mapping=mapping, strict=True).init(model)
    assert_close(model(ROWS), original(torch.tensor(ROWS)).detach())


def test_a_layer_that_saw_only_zeros_or_nothing_is_refused(keras):
    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.rare = nn.Linear(6, 3), nn.Linear(2, 3), nn.Linear(3, 3)

        def forward(self, x, y):
            return self.a(x) + self.b(y) if x.max() < 9 else self.rare(self.a(x))

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.rare = (keras.layers.Dense(3, name=name) for name in ("a", "b", "rare"))
            self.rare.build((None, 3))

        def call(self, x, y):
            return self.a(x) + self.b(y)

    (model := Model())(ROWS, ROWS[:, :2])
    with refused(model, "prove b: it is given only zeros"):
        PortFrom(Original(), (ROWS, 0 * ROWS[:, :2]), ignore="rare/*").init(model)
    with refused(model, "prove rare: the example never reaches it"):
        PortFrom(Original(), (ROWS, ROWS[:, :2])).init(model)


def test_ctrl_c_at_any_moment_leaves_the_model_as_it_was(keras):
    original, model = Heads().bfloat16(), heads(keras)
    before, port, calls = values_of(model), PortFrom(original, ROWS), 0

    def plan(interrupt_at):
        def count(frame, event, argument):
            nonlocal calls
            calls += event == "call" and "porting" in frame.f_code.co_filename
            if calls == interrupt_at:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.setprofile(count)
        try:
            port.plan(model)
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGINT, handler)

    plan(-1)
    for moment in np.linspace(1, calls - 5, 12, dtype=int):
        calls = 0
        with pytest.raises(KeyboardInterrupt):
            plan(moment)
        assert_same(values_of(model), before)
        assert original.training and original.mu.weight.dtype == torch.bfloat16
        assert not any("call" in vars(layer) for layer in model.layers)


def test_a_mask_beside_zeros_does_not_set_the_scale_of_the_error():
    assert output_error(np.float32([-1e9, 0.6]), np.float32([-1e9, 0])) > 0.5
    assert output_error(np.float32([-1e9 + 64, 0]), np.float32([-1e9, 0])) < 1e-6


def test_a_keras_originals_idle_relu_must_be_in_the_model_too(keras):
    original, model = (keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, relu)]) for relu in ("relu", None))
    original.set_weights([noise(3, 2), np.float32([9, 7])])
    with refused(model, "the original applies a ReLU"):
        PortFrom(original, noise(4, 3)).init(model)


@pytest.mark.parametrize("relu", ["inside", "layer", "operation", None])
def test_a_relu_that_saw_only_positive_values_must_be_in_the_model_too(keras3, relu):
    original, L = nn.Sequential(nn.Linear(3, 2), nn.ReLU()), keras3.layers
    original[0].bias.data = torch.tensor([9.0, 7.0])
    result = L.Dense(2, "relu" if relu == "inside" else None)(given := keras3.Input((3,)))
    after = {"layer": L.ReLU(), "operation": keras3.ops.relu}.get(relu, lambda value: value)
    model, fresh = keras3.Model(given, after(result)), 100 * (noise(9, 3) - 0.5)
    if relu:
        PortFrom(original, noise(4, 3)).init(model)
        np.testing.assert_allclose(model(fresh), original(torch.tensor(fresh)).detach(), atol=1e-4)
    else:
        with refused(model, "the original applies a ReLU"):
            PortFrom(original, noise(4, 3)).init(model)


class ReluThenClamp(nn.Module):
    def forward(self, x):
        return x.relu().clamp(max=6)


@pytest.mark.parametrize("ours", ["relu", "relu6", None, 6, 4])
@pytest.mark.parametrize("theirs", [nn.ReLU, nn.ReLU6, ReluThenClamp])
def test_a_bound_that_the_example_never_reaches_must_be_the_originals(keras3, theirs, ours):
    original, L = nn.Sequential(nn.Linear(3, 8), theirs(), nn.Linear(8, 2)), keras3.layers
    first = [L.Dense(8, ours)] if isinstance(ours, str) else [L.Dense(8), L.ReLU(ours)]
    model, fresh = keras3.Sequential([keras3.Input((3,)), *first, L.Dense(2)]), 100 * (noise(9, 3) - 0.5)
    if ours in (("relu", None) if theirs is nn.ReLU else ("relu6", 6)):
        PortFrom(original, noise(4, 3)).init(model)
        np.testing.assert_allclose(model(fresh), original(torch.tensor(fresh)).detach(), atol=1e-4)
    else:
        with refused(model, "upper bound"):
            PortFrom(original, noise(4, 3)).init(model)


def test_the_bounds_of_a_keras_original_and_of_its_graph_are_compared_too(keras, tmp_path):
    def network(bound):
        layers = [keras.layers.Dense(8), keras.layers.ReLU(bound), keras.layers.Dense(2)]
        return keras.Sequential([keras.Input((3,)), *layers])

    (original := network(6.0)).export(str(tmp_path), **({"verbose": False} if hasattr(keras, "ops") else {}))
    for source in (original, tmp_path):
        with refused(model := network(None), "no upper bound"):
            PortFrom(source, noise(4, 3)).init(model)
        PortFrom(source, x := noise(4, 3)).init(model := network(6.0))
        np.testing.assert_allclose(model(100 * x), original(100 * x), atol=1e-4)


def test_an_output_is_not_excused_for_holding_nan(keras3):
    original, L = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), keras3.layers
    original.forward = lambda x: (original[1](hidden := original[0](x)), hidden.tanh())
    hidden = L.Dense(4)(given := keras3.Input((3,)))
    wrong = L.Lambda(lambda value: value * np.float32([np.nan, 1, 1, 1]))(hidden)
    with refused(model := keras3.Model(given, [L.Dense(5, name="head")(hidden), wrong]), "outputs differ"):
        PortFrom(original, noise(4, 3), ignore="head").init(model)


@pytest.mark.parametrize("step", ["softmax", "norm"])
def test_a_step_that_ignores_a_shift_does_not_hide_a_missing_relu(keras3, step):
    L = keras3.layers
    theirs, ours = (
        (nn.Softmax(-1), L.Softmax()) if step == "softmax" else (nn.LayerNorm(4, 1e-3), L.LayerNormalization())
    )
    original = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), theirs)
    original[0].bias.data = torch.tensor([9.0, 7.0, 8.0, 8.5])
    with refused(model := keras3.Sequential([keras3.Input((3,)), L.Dense(4), ours]), "applies a ReLU"):
        PortFrom(original, noise(4, 3)).init(model)


def test_a_mask_does_not_hide_a_missing_relu(keras3):
    original = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
    original.register_forward_hook(lambda module, given, result: result + torch.tensor([-1e9, 0]))
    original[0].bias.data = torch.tensor([-9.0, 9.0])
    masked = keras3.layers.Lambda(lambda value: value + np.float32([-1e9, 0]))
    with refused(model := keras3.Sequential([keras3.Input((3,)), keras3.layers.Dense(2), masked]), "applies a ReLU"):
        PortFrom(original, noise(4, 3)).init(model)


# Random twins. Each is described by a dict, and a mutation changes one entry of the model's.
ACTIVATIONS = ["linear", "relu", "tanh", "sigmoid", "gelu", "elu", "softmax"]
MUTATIONS = ["none", "activation", "epsilon", "bias", "stride", "residual", "exchange", "drop", "mask", "head"]


def described(rng):
    return {
        "activation": rng.choice(ACTIVATIONS[1:6]),
        "epsilon": rng.choice([1e-5, 1e-1]),
        "bias": rng.choice([True, False]),
        "stride": int(rng.choice([1, 2])),
        "residual": rng.choice([True, False]),
        "mask": rng.choice([0, -1e9, -np.inf]),
        "heads": [(int(rng.choice([2, 3])), rng.choice(ACTIVATIONS)) for _ in range(rng.integers(1, 4))],
    }


def mutated(spec, mutation, rng):
    """The model's description, and for each of its outputs the original's that it was written to be."""
    spec, order = dict(spec), list(range(len(spec["heads"])))
    if mutation == "exchange":
        order = list(rng.permutation(order))
    elif mutation == "drop":
        order = order[:1] if len(order) == 1 else list(np.delete(order, rng.integers(len(order))))
    elif mutation == "head":
        spec["heads"] = [(spec["heads"][0][0], rng.choice(ACTIVATIONS)), *spec["heads"][1:]]
    elif mutation != "none":
        spec[mutation] = next(value for _ in range(99) if (value := described(rng)[mutation]) != spec[mutation])
    return spec, order


class Twin(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec, self.conv = spec, nn.Conv1d(3, 4, 2, spec["stride"], bias=spec["bias"])
        self.norm, self.fc = nn.LayerNorm(4, spec["epsilon"]), nn.Linear(4, 4)
        self.heads = nn.ModuleList(nn.Linear(4, width) for width, _ in spec["heads"])

    def forward(self, x):
        def activated(name, value):
            return value if name == "linear" else value.softmax(-1) if name == "softmax" else getattr(F, name)(value)

        x = self.norm(self.conv(x).transpose(1, 2))
        x = (activated(self.spec["activation"], self.fc(x)) + x * int(self.spec["residual"])).mean(1)
        outputs = [activated(name, head(x)) for head, (_, name) in zip(self.heads, self.spec["heads"], strict=True)]
        outputs[0] = outputs[0] + F.pad(torch.tensor([self.spec["mask"]]).float(), (0, outputs[0].shape[1] - 1))
        return outputs


def twin(keras, spec, order):
    L, given = keras.layers, keras.Input((6, 3))
    x = L.LayerNormalization(epsilon=spec["epsilon"])(L.Conv1D(4, 2, spec["stride"], use_bias=spec["bias"])(given))
    y = L.Dense(4, str(spec["activation"]))(x)
    x = L.GlobalAveragePooling1D()(L.Add()([x, y]) if spec["residual"] else y)
    outputs = [L.Dense(width, str(name))(x) for width, name in spec["heads"]]
    mask = np.pad(np.float32([spec["mask"]]), (0, spec["heads"][0][0] - 1))
    outputs[0] = L.Lambda(lambda value: value + mask)(outputs[0])
    return keras.Model(given, [outputs[index] for index in order])


def test_a_mutated_twin_is_refused_or_computes_the_same():
    """SESSINIT_TRIALS sets the number of trials."""
    keras, outcomes = next(iter(KERASES.values())), collections.Counter()
    for seed in range(int(os.environ.get("SESSINIT_TRIALS", 20))):
        rng, mutation = np.random.default_rng(seed), MUTATIONS[seed % len(MUTATIONS)]
        torch.manual_seed(seed)
        original = Twin(spec := described(rng))
        for parameter in original.parameters():
            nn.init.normal_(parameter, 0, 0.7)
        model = twin(keras, *mutated(spec, mutation, rng))
        example, fresh = rng.normal(size=(2, 4, 3, 6)).astype("float32")
        before = values_of(model)
        try:
            PortFrom(original, example).init(model)
        except SessInitError as error:
            assert mutation != "none" or "too poor" in str(error), (seed, error)
            assert_same(values_of(model), before)
            outcomes[mutation, "refused"] += 1
            continue
        ours = model(fresh.transpose(0, 2, 1))
        ours = ours if isinstance(ours, list) else [ours]
        theirs = [output.detach().numpy() for output in original(torch.tensor(fresh))]
        # Each output equals the one at its position. Where some are left out, the rest keep their order.
        remaining = iter(theirs)
        for mine in ours:
            is_equal = (mine.shape == other.shape and np.allclose(mine, other, 1e-3, 1e-3) for other in remaining)
            outcomes[mutation, "equal" if any(is_equal) else f"WRONG in trial {seed}"] += mine is ours[0]
    print(sorted(outcomes.items()))
    assert {outcome for _, outcome in outcomes} == {"refused", "equal"}
