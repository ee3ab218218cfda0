import gc

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit
from sessinit.tests import models
from sessinit.tests.helpers import (
    KERASES,
    assert_close,
    assert_same,
    noise,
    randomise,
    refused,
    v1,
    values_of,
)
from sessinit.tests.models import stack, train_step

X = noise(4, 3)


@pytest.fixture
def save(tmp_path):
    return lambda *root, **parts: tf.train.Checkpoint(*root, **parts).save(str(tmp_path / "ckpt"))


class Square(tf.Module):
    """All shapes alike, so that only structure can tell its variables apart."""

    def __init__(self, named=True):
        super().__init__()
        self.weights = [tf.Variable(noise(3, 3) - 0.5, name=name if named else None) for name in "abc"]

    def __call__(self, x):
        for weight in self.weights:
            x = tf.tanh(x @ weight)
        return x


def test_shared_variables_cycles_and_every_edge(save):
    saved = tf.Module()
    saved.a, saved.z = Square(), {"odd/na.me": tf.Module()}
    saved.a.parent, saved.z["odd/na.me"].w = saved, saved.a.weights[1]
    model = tf.Module()
    model.z = {"odd/na.me": tf.Module()}
    model.z["odd/na.me"].w, model.z["odd/na.me"].parent = tf.Variable(noise(3, 3)), model
    report = SmartInit(save(saved), strict=True).init(model)
    assert_same(values_of(model), [saved.a.weights[1].numpy()])
    assert "ATTRIBUTES" not in str(report.to_dict())


def test_several_places_are_an_error_that_says_how_to_choose(save):
    teacher, student, model = Square(), Square(), Square()
    path = save(teacher=teacher, student=student)
    with refused(model, "'student', 'teacher'.*rename="):
        SmartInit(path).init(model)
    for options, expected in (({"rename": {"^teacher/": ""}}, teacher), ({"ignore": "teacher/*"}, student)):
        SmartInit(path, strict=True, **options).init(model)
        assert_same(values_of(model), values_of(expected))


def test_matching_only_counters_is_an_error(save, keras):
    saved, model = randomise(stack(keras, "a", "b")), stack(keras, "a", "b")
    path, target = save(net=saved, step=tf.Variable(3)), tf.train.Checkpoint(model=model, step=tf.Variable(0))
    with refused(model, "only counters") as caught:
        SmartInit(path).init(target)
    SmartInit(path, strict=True, **caught.value.report.hints[0].options).init(target)
    assert_same([*values_of(model), target.step.numpy()], [*values_of(saved), 3])


def test_a_bare_model_into_a_checkpoint_target(save, keras):
    saved, model = randomise(stack(keras, None, None)), stack(keras, None, None)
    SmartInit(save(saved), weights_only=True, strict=True).init(tf.train.Checkpoint(model=model, step=tf.Variable(0)))
    assert_same(values_of(model), values_of(saved))


def test_a_checkpoint_with_a_root(save, keras):
    saved, model, step = randomise(stack(keras, None, None)), stack(keras, None, None), tf.Variable(0)
    SmartInit(save(saved, step=tf.Variable(4)), strict=True).init(tf.train.Checkpoint(model, step=step))
    assert_same([*values_of(model), step.numpy()], [*values_of(saved), 4])


def test_a_loaded_saved_model_as_target(tmp_path):
    saved = Square()
    tf.saved_model.save(saved, str(tmp_path / "a"))
    tf.saved_model.save(Square(), str(tmp_path / "b"))
    model = tf.saved_model.load(str(tmp_path / "b"))
    SmartInit(tmp_path / "a", strict=True).init(model)
    assert_same(values_of(model), values_of(saved))


@pytest.mark.parametrize("named", [True, False])
def test_weights_that_only_the_optimizer_holds(save, keras3, keras, named):
    saved, optimizer = randomise(models.subclassed(keras3, named=named)), keras3.optimizers.Adam()
    train_step(saved, optimizer)
    model = models.subclassed(keras, named=named)
    SmartInit(save(model=saved, optimizer=optimizer), strict=True).init(model)
    assert_close(model(X), saved(X))


def test_weights_that_the_file_cannot_prove_are_missing(save, keras3):
    saved, optimizer = models.subclassed(keras3), keras3.optimizers.SGD()
    train_step(saved, optimizer)
    for parts in ({}, {"optimizer": optimizer}):
        report = SmartInit(save(model=saved, **parts)).init(models.subclassed(keras3))
        assert len(report.missing) == 8 and "held in a list" in report.causes["blocks/1/proj/kernel"]


def optimizer_cases():
    for generation, keras in KERASES.items():
        made = keras.optimizers
        kinds = {
            "Adam": lambda made=made: made.Adam(0.05, amsgrad=True),
            "Adam with ema": lambda made=made: made.Adam(0.05, use_ema=True, ema_overwrite_frequency=3),
            "SGD": lambda made=made: made.SGD(0.05, momentum=0.9),
            "RMSprop": lambda made=made: made.RMSprop(0.05, momentum=0.5, centered=True),
            "Adafactor": lambda made=made: made.Adafactor(0.05),
        }
        if generation == "keras2":
            kinds["legacy Adam"] = lambda made=made: made.legacy.Adam(0.05)
        else:
            kinds["Nadam"] = lambda made=made: made.Nadam(0.05)
            kinds["accumulating"] = lambda made=made: made.Adam(0.05, gradient_accumulation_steps=3)
        for name, make in kinds.items():
            yield pytest.param(lambda keras=keras: stack(keras, None, None), make, id=f"{generation} {name}")
    yield pytest.param(Square, lambda: v1.train.AdamOptimizer(0.05), id="v1 Adam")
    yield pytest.param(Square, lambda: pytest.importorskip("sonnet").optimizers.Adam(0.05), id="Sonnet Adam")
    yield pytest.param(
        Square, lambda: pytest.importorskip("sonnet").optimizers.Momentum(0.05, 0.9), id="Sonnet Momentum"
    )


@pytest.mark.parametrize("slots", ["exist", "come later", "come later, traced"])
@pytest.mark.parametrize(("make_model", "make_optimizer"), optimizer_cases())
def test_resume_with_reordered_variables(save, make_model, make_optimizer, slots):
    saved, saved_optimizer = make_model(), make_optimizer()
    for _ in range(2):
        train_step(saved, saved_optimizer)
    path = save(model=saved, optimizer=saved_optimizer, step=tf.Variable(2))
    model, optimizer = make_model(), make_optimizer()
    if slots == "exist":
        train_step(model, optimizer, -1)
    target = tf.train.Checkpoint(model=model, optimizer=optimizer, step=tf.Variable(0))
    report = SmartInit(path).init(target)
    assert (report.missing, report.unused, int(target.step), int(target.save_counter)) == ([], [], 2, 1)
    step = tf.function(train_step) if "traced" in slots else train_step
    for _ in range(2):
        train_step(saved, saved_optimizer)
        step(model, optimizer, -1)
    for actual, expected in zip(values_of(model), values_of(saved), strict=True):
        assert_close(actual, expected)
    assert not {"build", "_create_slots", "_initialize"} & set(vars(optimizer))


def test_slots_of_nameless_variables_are_paired_in_order_with_a_warning(save, snt, caplog):
    saved, model = Square(named=False), Square(named=False)
    optimizers = [snt.optimizers.Adam(0.05) for _ in "ab"]
    train_step(saved, optimizers[0])
    SmartInit(save(model=saved, optimizer=optimizers[0])).init(
        tf.train.Checkpoint(model=model, optimizer=optimizers[1])
    )
    train_step(saved, optimizers[0])
    train_step(model, optimizers[1])
    assert_same(values_of(model), values_of(saved))
    assert "paired in order" in caplog.text


@pytest.mark.parametrize("slots", ["exist", "come later"])
@pytest.mark.parametrize(
    ("kind", "name", "warns"), [("RMSprop", None, True), ("Adam", None, False), ("Adam", "mine", False)]
)
def test_slots_from_another_kind_of_optimizer_come_with_a_warning(save, keras, kind, name, warns, slots, caplog):
    saved, model, old = stack(keras, "body"), stack(keras, "body"), keras.optimizers.Adam()
    new = getattr(keras.optimizers, kind)(**{"name": name} if name else {})
    train_step(saved, old)
    if slots == "exist":
        train_step(model, new)
    SmartInit(save(model=saved, optimizer=old)).init(tf.train.Checkpoint(model=model, optimizer=new))
    train_step(model, new)
    assert ("saved as 'adam' and is now 'rmsprop'" in caplog.text) == ("was saved as" in caplog.text) == warns


def test_slots_of_an_ignored_head_are_left_alone(save, keras):
    saved, optimizer = stack(keras, "body", keras.layers.Dense(5, name="head")), keras.optimizers.Adam()
    train_step(saved, optimizer)
    path = save(model=saved, optimizer=optimizer)
    model, new = stack(keras, "body", "head"), keras.optimizers.Adam()
    SmartInit(path, ignore="head/*").init(tf.train.Checkpoint(model=model, optimizer=new))
    new.build(model.trainable_variables)
    assert_same(
        [slot.numpy() for slot in new._momentums],
        [*(s.numpy() for s in optimizer._momentums[:2]), np.zeros((3, 3)), np.zeros(3)],
    )


def test_fine_tuning_leaves_the_optimizer_alone(save, keras):
    saved = randomise(stack(keras, "a"))
    saved.compile(keras.optimizers.Adam(0.5, use_ema=True), "mse")
    for _ in range(3):
        train_step(saved, saved.optimizer)
    path = save(model=saved, optimizer=saved.optimizer)
    for as_checkpoint in (False, True):
        model = stack(keras, "a")
        model.compile(keras.optimizers.Adam(1e-5), "mse")
        target = tf.train.Checkpoint(model=model, optimizer=model.optimizer) if as_checkpoint else model
        SmartInit(path, weights_only=as_checkpoint).init(target)
        model.optimizer.build(model.trainable_variables)
        assert_same(values_of(model), values_of(saved))
        assert (model.optimizer.learning_rate.numpy(), model.optimizer.iterations.numpy()) == (
            np.float32(1e-5),
            0,
        )
        assert not model.optimizer._momentums[0].numpy().any()
    SmartInit(path, ema=True).init(model)
    assert_same(values_of(model), [average.numpy() for average in saved.optimizer._model_variables_moving_average])


def test_tables_generators_and_iterators(save):
    def parts():
        return {
            "table": tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
            "rng": tf.random.Generator.from_seed(1),
            "iterator": iter(tf.data.Dataset.range(50).shuffle(20, seed=3)),
            "w": tf.Variable(noise(2)),
        }

    def advance(state):
        return [
            state["table"].lookup(tf.constant(["a", "b"])),
            state["rng"].normal([2]),
            next(state["iterator"]),
        ]

    saved, state, untouched = parts(), parts(), parts()
    saved["table"].insert(tf.constant(["a"]), tf.constant([7], tf.int64))
    advance(saved)
    path = save(**saved)
    with pytest.raises(SessInitError):
        SmartInit(path).init(tf.train.Checkpoint(**{**state, "w": tf.Variable(noise(3))}))
    assert_same(advance(state), advance(untouched))
    assert not SmartInit(path).init(tf.train.Checkpoint(**state)).unused
    assert_same(advance(state), advance(saved))


def test_waiting_for_slots_holds_one_checkpoint_open(save):
    saved, optimizer = Square(), v1.train.AdamOptimizer()
    train_step(saved, optimizer)
    path = save(model=saved, optimizer=optimizer)
    target = tf.train.Checkpoint(model=Square(), optimizer=v1.train.AdamOptimizer())

    def open_files():
        return sum(
            type(item).__name__ == "FileIO" and str(item.name).startswith(path) and not item.closed
            for item in gc.get_objects()
        )

    for _ in range(5):
        SmartInit(path).init(target)
    assert open_files() == 2
    train_step(target.model, target.optimizer)
    assert open_files() == 0


def test_an_item_without_weights_in_a_list_changes_nothing(save, snt):
    saved = snt.Sequential([snt.Linear(3) for _ in "abc"])
    saved(X)
    model = snt.Sequential([snt.Linear(3), tf.identity, snt.Linear(3), snt.Flatten(), snt.Linear(3)])
    model(X)
    SmartInit(save(saved), strict=True).init(model)
    assert_close(model(X), saved(X))


def test_counters_beside_a_model_that_has_no_variables_yet(save):
    path = save(model=Square(), step=tf.Variable(3))
    target = tf.train.Checkpoint(model=tf.Module(), step=tf.Variable(0))
    with refused({"step": target.step}, "no weights.*deferred"):
        SmartInit(path).init(target)
    SmartInit(path, ignore="model/*").init(target)
    assert int(target.step) == 3
