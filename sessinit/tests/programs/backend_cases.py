"""One table of cases for every back end of Keras 3. It prints each failure, and exits with their number.

    KERAS_BACKEND=jax python backend_cases.py FOLDER [--gpu] [CASE ...]

Back ends that are given the same folder also read each other's files. On JAX and PyTorch, TensorFlow cannot be
imported here.
"""

import contextlib
import copy
import functools
import gc
import io
import json
import logging
import os
import pathlib
import sys
import time
import traceback

BACKEND, WANTS_GPU = os.environ["KERAS_BACKEND"], "--gpu" in sys.argv
if BACKEND != "tensorflow":
    sys.modules["tensorflow"] = None
os.environ.update(JAX_NUM_CPU_DEVICES="4", JAX_DISABLE_MOST_OPTIMIZATIONS="1", JAX_DEFAULT_MATMUL_PRECISION="highest")

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from keras import layers  # noqa: E402

import sessinit  # noqa: E402
from sessinit import AutoResume, ChainInit, PortFrom, SessInitError, SmartInit  # noqa: E402
from sessinit.backends import fast_paths  # noqa: E402
from sessinit.cli.main import main  # noqa: E402

SHARED = pathlib.Path(sys.argv[1]).absolute()
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 16, 4)).astype("f4")
CASES = {}


def case(*backends):
    def enter(function):
        if not backends or BACKEND in backends:
            CASES[function.__name__] = function

    return enter


def noise(*shape):
    return RANDOM.uniform(0.1, 1, shape).astype("f4")


def filled(model):
    for variable in model.weights:
        variable.assign(noise(*variable.shape))
    return model


def values(variables):
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in getattr(variables, "weights", variables)]


def same(one, other):
    for a, b in zip(values(one), values(other), strict=True):
        np.testing.assert_array_equal(a, b)


def stack(*inner):
    inner = inner or [layers.Dense(4, name="a"), layers.Dense(4, name="b")]
    return filled(keras.Sequential([keras.Input((4,)), *inner]))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks, self.norm = [layers.Dense(4), layers.Dense(4)], layers.BatchNormalization()
        self.heads = {"left": layers.Dense(4)}

    def call(self, x):
        return self.heads["left"](self.norm(self.blocks[1](self.blocks[0](x))))


def net():
    model = Net()
    model(X)
    return filled(model)


@case()
def files_and_live_sources():
    saved = net()
    saved.save_weights(SHARED / f"{BACKEND}.weights.h5")
    np.savez(SHARED / f"{BACKEND}-values.npz", *values(saved))
    for name in ("own.safetensors", "own.npz"):
        assert "blocks/1/kernel" in sessinit.export(saved, name).written
    for source in (saved, "own.safetensors", "own.npz"):
        model = net()
        assert len(SmartInit(source, strict=True).init(model).loaded) == 10
        same(model, saved)
    for path in SHARED.glob("*.weights.h5"):
        model = net()
        SmartInit(path, strict=True).init(model)
        same(model, np.load(SHARED / f"{path.name.partition('.')[0]}-values.npz").values())


@case()
def a_checkpoint_of_tensorflow():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        saved = stack()  # TensorFlow would leave out the layers that a Net keeps in a list
        tf.train.Checkpoint(model=saved).write(SHARED / "ckpt")
        np.savez(SHARED / "ckpt-values.npz", *values(saved))
    if (SHARED / "ckpt.index").exists():
        model = stack()
        SmartInit(SHARED / "ckpt").init(model)
        same(model, np.load(SHARED / "ckpt-values.npz").values())


@case()
def plans_and_refusals_change_nothing():
    model = stack()
    before = values(model)
    assert list(SmartInit({"a/bias": noise(4)}).plan(model).loaded) == ["a/bias"]
    with pytest.raises(SessInitError, match="b/bias"):
        SmartInit({"a/bias": noise(4), "b/bias": noise(5)}).init(model)
    with pytest.raises(SessInitError, match="does not fit"):
        SmartInit({"n": np.int64(1 << 40)}).init({"n": keras.Variable(0, dtype="int32", trainable=False)})
    same(model, before)


@case()
def chains_options_and_build():
    first, bias = stack(), noise(4)
    model, report = ChainInit([SmartInit(first), SmartInit({"b/bias": bias})]).build(stack)
    same(model, [*values(first)[:3], bias])
    kept = values(model)[0]
    other = stack()
    SmartInit(other, ignore=[model.weights[0]]).init(model)
    same(model, [kept, *values(other)[1:]])
    assert not report.missing


@case("jax", "torch")
def build_runs_only_the_initialisers_that_count():
    class Scaled(layers.Layer):  # Keras has to call it to find its output's shape
        def build(self, shape):
            self.factor = self.add_weight((1, 4), name="factor")

        def call(self, x):
            return x * self.factor

    def make(use=None):
        keras.utils.set_random_seed(2)
        inputs = keras.Input((4,))
        model = keras.Model(inputs, layers.Dense(3, name="b")(layers.Dense(5, name="a")(Scaled(name="s")(inputs))))
        seen.append(use and values([use(model.layers[2])]))
        return model

    seen, shapes, draw = [], [], keras.initializers.VarianceScaling.__call__
    saved, fresh = filled(make()), make()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            keras.initializers.VarianceScaling, "__call__", lambda *a, **k: shapes.append(a[1]) or draw(*a, **k)
        )
        model, _ = SmartInit(saved, ignore="b").build(make)
    assert shapes == [(5, 3)] or not fast_paths.allowed(), shapes
    same(model, [*saved.weights[:3], *fresh.weights[3:]])
    assert [(type(v), type(v.value)) for v in model.weights] == [(type(v), type(v.value)) for v in fresh.weights]

    uses = [
        lambda a: a(X),
        lambda a: a.kernel.numpy(),
        lambda a: copy.deepcopy(a.kernel),
        lambda a: a.kernel.assign(X[:5].T),
    ]
    if BACKEND == "torch":
        import torch

        def of_a_dropped_variable(_):
            parameter = keras.Variable(keras.initializers.HeNormal(1), (2, 2)).value
            gc.collect()
            return parameter

        uses += [
            lambda a: sum(parameter.data.mul_(2).sum() for parameter in a.parameters()),
            lambda a: torch.as_tensor(a.kernel.value, dtype=torch.float64),
            lambda a: torch.nn.Parameter(a.kernel.value),
            lambda a: torch.Tensor(a.kernel.value) * 2,
            lambda a: torch.cat([a.kernel.value.as_subclass(torch.Tensor)]),
            lambda a: torch.Tensor._make_subclass(torch.Tensor, a.kernel.value).clone(),
            lambda a: torch.empty(0).set_(a.kernel.value.untyped_storage().clone()),
            of_a_dropped_variable,
        ]
    for use in uses:
        same(SmartInit(saved, only="b").build(functools.partial(make, use))[0].weights[:3], make(use).weights[:3])
        same(*seen[-2:])


@case()
def large_values_dtypes_and_a_swap():
    shapes = {"a": (2100, 2100), "b": (2100, 2100), "half": (3,), "brain": (3,), "count": (), "flags": (2,)}
    kinds = {"half": "float16", "brain": "bfloat16", "count": "int32", "flags": "bool"}
    layer = layers.Layer()
    for name, shape in shapes.items():
        setattr(layer, name, layer.add_weight(shape, "zeros", kinds.get(name), trainable=name < "br", name=name))
    stored = {"a": noise(2100, 2100), "b": noise(2100, 2100), "half": [1.5, 2, 3], "brain": [4.0, 5, 6.5], "count": 7}
    stored["flags"] = [True, False]
    places = [str(variable.value.device) for variable in layer.weights]
    SmartInit(stored, strict=True).init(layer)
    same(layer, stored.values())
    SmartInit(layer, rename=lambda name: {"a": "b", "b": "a"}.get(name, name), only=["a", "b"]).init(layer)
    same([layer.a, layer.b], [stored["b"], stored["a"]])
    assert [str(variable.value.device) for variable in layer.weights] == places


@case("jax", "torch")
def a_source_in_the_memory_of_the_target():
    target = {name: keras.Variable(noise(2100, 2100)) for name in "abc"}  # too large to be read all at once
    views = [lambda variable: variable, lambda variable: variable.value]
    if BACKEND == "torch":
        views.append(lambda variable: variable.value.detach().numpy())
    for view in views:
        a, b, c = values(target.values())
        source = {name: view(target[other]) for name, other in ("ab", "bc", "ca")}
        SmartInit(source, layout="tensorflow").init(target)
        same(target.values(), [b, c, a])


@case()
def an_average_with_the_target():
    def make():
        return keras.Sequential(
            [keras.Input((2100,)), *(layers.Dense(2100, None, False, "ones", name=n) for n in "ab")]
        )

    model, other = filled(make()), make()
    a, b = values(model)
    SmartInit(sessinit.average([model, other]), rename={"^a/": "c/", "^b/": "a/", "^c/": "b/"}).init(model)
    same(model, [(b + 1) / 2, (a + 1) / 2])


@case("torch")
def a_module_in_the_memory_of_the_target():
    import torch

    module = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.tensor(noise(2100, 2100))) for name in "ab"})
    target = {"a": keras.Variable(module["b"]), "b": keras.Variable(module["a"])}
    a, b = values(target.values())
    SmartInit(module, layout="tensorflow").init(target)
    same(target.values(), [b, a])


@case("torch")
def variables_in_one_memory():
    import torch

    before, stored = noise(4), {"a": noise(4), "b": noise(4)}
    tensor = torch.tensor(before)
    first = keras.Variable(tensor)
    for second, cause in ((keras.Variable(tensor), "shares its memory"), (keras.Variable(first.value), "is shared")):
        with pytest.raises(SessInitError, match=cause):
            SmartInit(stored).init({"a": first, "b": second})
        same([first], [before])


@case()
def compiled_functions_see_the_load():
    def make():
        return stack(layers.Normalization(name="n"), layers.Dense(4, name="a"))

    model, saved = make(), make()
    saved.layers[0].finalize_state()
    saved.save_weights("n.weights.h5")
    model.compile("sgd", "mse")
    model.evaluate(X, Y, verbose=0)
    SmartInit("n.weights.h5").init(model)
    expected = np.mean((values([saved(X)])[0] - Y) ** 2)
    np.testing.assert_allclose(model.evaluate(X, Y, verbose=0), expected, rtol=1e-4)


@case()
def the_callback():
    saved = stack()
    lazy = keras.Sequential([layers.Dense(4, name="a"), layers.Dense(4, name="b")])
    outputs = lazy.predict(X, verbose=0, callbacks=[SmartInit(saved).as_callback()])
    np.testing.assert_allclose(outputs, values([saved(X)])[0], rtol=1e-5)
    model = keras.Sequential([layers.Dense(4, name="a"), layers.Dense(4, name="b")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(X, Y, verbose=0, callbacks=[SmartInit(saved).as_callback()])
    same(model, saved)


@case()
def loading_and_saving_in_the_middle_of_fit():
    model, saved, seen = stack(), stack(), []

    def after(batch, logs):
        if batch == 0:
            SmartInit(saved, only="a").init(model)
        elif batch == 1:
            SmartInit(saved.layers[1]).init(model.layers[1])
        else:
            sessinit.export(model, "during.npz")
            seen[:] = np.load("during.npz").values()

    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(X, Y, batch_size=4, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=after)])
    same(model, saved)
    same(seen, saved)


@case("jax")
def a_load_after_the_last_batch_of_a_generator():
    model, saved = stack(), stack()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    for source, target in ((saved.layers[0], model.layers[0]), (saved, model)):
        load = SmartInit(source).init
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: load(target))  # noqa: B023
        model.fit((batch for batch in [(X, Y)]), shuffle=False, verbose=0, callbacks=[callback])
        same(target, source)


@case("jax")
def a_failed_call_brings_back_no_old_values():
    model, saved = stack(), stack()
    model.predict_on_batch(X)
    model.set_weights(saved.get_weights())
    with pytest.raises(ValueError, match="shape"):
        model.predict_on_batch(X[:, :3])
    SmartInit(saved).plan(model)
    same(model, saved)


@case()
def resuming_an_optimizer_from_a_keras_file():
    def make():
        model = stack()
        model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=BACKEND == "tensorflow")
        return model

    saved, model = make(), make()
    saved.fit(X, Y, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint("keras-run/{epoch}.keras")])
    AutoResume("keras-run").init(model)
    same([*model.weights, *model.optimizer.variables], [*saved.weights, *saved.optimizer.variables])


class Crash(keras.callbacks.Callback):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.at:
            raise InterruptedError


def job(folder=None, crash=None, every=1, steps=1, rewind_data=True):
    keras.utils.set_random_seed(1)
    inner = [layers.Dense(4, name="a"), layers.Dropout(0.3), layers.BatchNormalization(name="n")]
    model = keras.Sequential([keras.Input((4,)), *inner])
    model.compile(keras.optimizers.Adam(0.1), "mse", steps_per_execution=steps, run_eagerly=BACKEND == "tensorflow")
    options = {
        "batch_size": 4,
        "epochs": 3,
        "verbose": 0,
        "validation_data": (X[:4], Y[:4]),
        "callbacks": [Crash(crash)],
    }
    if folder is None:
        return model, model.fit(X, Y, **options).history
    run = AutoResume(folder, save_every=every, rewind_data=rewind_data)
    return model, run.fit(model, X, Y, **options).history


def resumes_exactly(folder, **options):
    plain, history = job(**options)
    for crash in ((1, 2), (2, 0)):
        with pytest.raises(InterruptedError):
            job(folder, crash, **options)
    for _ in range(2):
        model, resumed = job(folder, **options)
        same([*model.variables, *model.optimizer.variables], [*plain.variables, *plain.optimizer.variables])
        assert resumed == history
    return plain


@case()
def fit_resumes_exactly():
    np.savez(SHARED / f"run-{BACKEND}.npz", *values(resumes_exactly(SHARED / f"run-{BACKEND}")))
    for folder in (path.with_suffix("") for path in SHARED.glob("run-*.npz")):
        model = stack(layers.Dense(4, name="a"), layers.BatchNormalization(name="n"))
        SmartInit(folder).init(model)
        same(model, np.load(f"{folder}.npz").values())
        if folder.name != f"run-{BACKEND}":
            with pytest.raises(SessInitError, match=f"cannot be resumed on {BACKEND}"):
                job(folder)


@case("jax", "torch")
def fit_resumes_with_several_steps_per_call():
    resumes_exactly("steps", steps=2, every=2)


@case("jax", "torch")
def hooks_and_data_that_draw_in_turn():
    class Noisy(keras.utils.PyDataset):
        order = tuple(range(16))

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return X[None, self.order[index]] + np.random.rand(4).astype("f4"), Y[None, index]

        def on_epoch_end(self):
            self.order = np.random.permutation(16)

    class ShufflesAsItStarts(Noisy):  # as a DataLoader's sampler does
        def __getitem__(self, index):
            if index == 0:
                self.on_epoch_end()
            return super().__getitem__(index)

    def train(fit, data, crash=None):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
        model.compile("sgd", "mse")
        hooks = dict.fromkeys(["on_epoch_begin", "on_train_batch_end"], lambda at, logs: np.random.rand())
        callbacks = [Crash(crash), keras.callbacks.LambdaCallback(**hooks)]
        fit(model, data(), epochs=3, shuffle=data is Noisy, verbose=0, callbacks=callbacks)
        return model

    for data in (Noisy, ShufflesAsItStarts):
        with pytest.raises(InterruptedError):
            train(AutoResume(data.__name__, save_every=14).fit, data, (1, 13))
        same(train(AutoResume(data.__name__).fit, data), train(keras.Model.fit, data))
    if BACKEND == "torch":
        import torch

        class Stream(torch.utils.data.IterableDataset):
            def __len__(self):
                return 16

            def __iter__(self):
                return ((x + np.random.rand(4).astype("f4"), y) for x, y in zip(X[:16], Y, strict=False))

        data, resume = functools.partial(torch.utils.data.DataLoader, Stream()), AutoResume("stream")
        with pytest.raises(InterruptedError):
            train(AutoResume("stream", save_every=14).fit, data, (1, 13))
        same(train(resume.fit, data), train(keras.Model.fit, data))


@case("jax", "torch")
def fit_without_rewinding():
    with pytest.raises(InterruptedError):
        job("afresh", (1, 0), every=None)
    model, history = job("afresh", every=None, rewind_data=False)
    assert (int(model.optimizer.iterations), len(history["loss"])) == (12, 3)


@case()
def ports_between_keras_models():
    def make(*names):
        return stack(
            layers.Dense(4, "tanh", name=names[0]), layers.LayerNormalization(), layers.Dense(4, name=names[1])
        )

    original, model = make("a", "b"), make("b", "a")
    assert sessinit.compare(original, model, X).first == "b"
    PortFrom(original, X).init(model)
    assert sessinit.compare(original, model, X).ok
    same(model, original)
    other = stack(layers.Dense(4, "relu"), layers.LayerNormalization(), layers.Dense(4))
    before = values(other)
    with pytest.raises(SessInitError, match="tanh"):
        PortFrom(original, X).init(other)
    same(other, before)


@case("torch")
def ports_from_pytorch():
    import torch

    original = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    model = stack(layers.Dense(4, "tanh"), layers.Dense(4))
    parameters = list(model.parameters())
    PortFrom(original, torch.tensor(X)).init(model)
    same(model, [tensor.detach().t() for tensor in original.parameters()])
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


@case("torch")
def tensors_that_keras_made():
    saved, model = stack(), stack()
    tensors = {"a/kernel": saved.weights[0].value, "a/bias": saved.weights[1].value}
    with pytest.raises(SessInitError, match="Keras's name"):
        SmartInit(tensors).init(model)
    SmartInit(tensors, layout="tensorflow").init(model)
    same(model.layers[0], saved.layers[0])
    SmartInit(tensors, layout="torch").init(model)
    same(model.weights[:1], [values(saved)[0].T])


@case("torch")
def wrapped_torch_modules():
    import torch

    def make(width=4):
        module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        model = stack(layers.TorchModuleWrapper(module, name="wrapped"), layers.Dense(width, name="head"))
        model(noise(5, 4), training=True)
        return filled(model), module

    saved, original = make()
    saved.save("wrapped.keras")
    saved.save_weights("wrapped.weights.h5")
    assert "wrapped/1.running_var" in sessinit.export(saved, "wrapped.npz").written
    for source in (saved, "wrapped.keras", "wrapped.weights.h5", "wrapped.npz"):
        model, module = make()
        assert len(SmartInit(source, strict=True).init(model).loaded) == 9
        same([model(X, training=False)], [saved(X, training=False)])
    listings = []
    module.register_state_dict_pre_hook(lambda *_: listings.append(1))
    SmartInit("wrapped.npz").init(model)
    assert len(listings) == 1, listings
    model, module = make(3)
    before = values(module.state_dict().values())
    with pytest.raises(SessInitError, match="head/kernel"):
        SmartInit("wrapped.keras").init(model)
    same(module.state_dict().values(), before)
    SmartInit(original, strict=True).init(model.layers[0])
    same(module.state_dict().values(), original.state_dict().values())

    def train(folder, epochs):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4))])
        model.compile("adam", "mse")
        AutoResume(folder).fit(model, X, Y, epochs=epochs, verbose=0)
        return model.layers[0].module.state_dict().values()

    train("wrapped-twice", 1)
    same(train("wrapped-twice", 2), train("wrapped-once", 2))


@case("jax", "torch")
def what_only_tensorflow_has():
    init = SmartInit({"a/bias": noise(4)})
    for call in (lambda: init.deferred(stack()), init.as_hook):
        with pytest.raises(SessInitError, match="exists only on TensorFlow"):
            call()


@case("jax")
def sharded_variables():
    from sessinit.sources.tensors import Raw

    saved = stack()
    sessinit.export(saved, "whole.safetensors")
    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"], keras.distribution.list_devices("cpu"))
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*a/kernel"], layouts[".*b/kernel"] = (None, "model"), ("batch", "model")
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model, shapes, read_into = stack(), [], Raw.read_into
        before = [variable.value.sharding for variable in model.weights]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Raw, "read_into", lambda *given: shapes.append(given[1].shape) or read_into(*given))
            SmartInit("whole.safetensors", strict=True).init(model)
        assert sorted(shapes) == [(2, 2)] * 4 + [(4,)] * 2 + [(4, 2)] * 2, shapes
        assert [variable.value.sharding for variable in model.weights] == before
        same(model, saved)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        AutoResume("sharded").fit(model, X, Y, verbose=0)
    SmartInit("sharded").init(saved)
    same(model, saved)


@case()
def doctor():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["doctor", "--json"]) == 0, output.getvalue()
    found = json.loads(output.getvalue())
    assert found["backend"] == BACKEND
    assert len(found["devices"]) >= (4 if BACKEND == "jax" else 1)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    (SHARED / BACKEND).mkdir(parents=True)
    os.chdir(SHARED / BACKEND)
    place = str(keras.Variable(np.zeros(1, "f4")).value.device)
    assert not WANTS_GPU or "cpu" not in place.lower(), f"Keras puts its variables on {place}"
    failures = 0
    for name in [name for name in sys.argv[2:] if name != "--gpu"] or CASES:
        start = time.process_time()
        try:
            CASES[name]()
        except BaseException:
            failures += 1
            traceback.print_exc(limit=-7, file=sys.stdout)
        print(f"{name}: {time.process_time() - start:.1f} s", flush=True)
    sys.exit(failures)
