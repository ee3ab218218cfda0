"""Loads seeded random cases with tensorpack and with sessinit, and requires the same result."""

import functools
import logging.handlers
import sys

import numpy as np
import tensorflow.compat.v1 as tf

import sessinit

tf.disable_eager_execution()
assert "tensorpack" not in sys.modules
made_before_tensorpack = sessinit.SmartInit({"w": 1.0})

from tensorpack.tfutils import sessinit as theirs  # noqa: E402
from tensorpack.tfutils import varmanip  # noqa: E402

folder = sys.argv[1]
rng = np.random.default_rng(0)
NAMES = ["conv0/W", "conv0/b", "bn/mean/EMA", "fc/W", "fc/W/Adam", "tower/fc/b", "x"]


def outcome(make_init, start, resource):
    with tf.Graph().as_default(), tf.Session() as session:
        variables = {name: tf.Variable(value, name=name, use_resource=resource) for name, value in start.items()}
        session.run(tf.global_variables_initializer())
        make_init().init(session)
        return session.run(variables)


def one_case(number):
    shapes = {name: tuple(rng.integers(1, 4, rng.integers(0, 4))) for name in NAMES}

    def sample(scope=""):
        names = ["conv0/W", "x", *(name for name in NAMES if rng.random() < 0.6)]
        return {scope + name: rng.normal(size=shapes[name]).astype("f4") for name in names}

    first, second, path = sample(), sample(), f"{folder}/model-{number}"
    (varmanip, sessinit)[number % 2].save_checkpoint_vars(first, path)
    (varmanip, sessinit)[number // 2 % 2].save_checkpoint_vars(second, path + ".npz")
    loose = {f"{name}:0": value[None].astype("f2") for name, value in second.items()}
    misfit = {**second, "x": np.zeros(99, "f4")}
    strategies = [
        ("", lambda m: m.SmartInit(path + ".index")),
        ("", lambda m: m.SmartInit(path + ".npz")),
        ("", lambda m: m.SmartInit([path, second])),
        (
            "",
            lambda m: m.ChainInit([m.DictRestore(second), m.JustCurrentSession(), m.SaverRestoreRelaxed(path)]),
        ),
        ("", lambda m: m.SaverRestore(path, ignore=["x"])),
        ("", lambda m: m.DictRestore(loose)),
        ("", lambda m: m.SmartInit(misfit, ignore_mismatch=True)),
        ("net/", lambda m: m.SaverRestore(path, "net")),
    ]
    for scope, make in strategies:
        start = sample(scope)
        expected, actual = (outcome(lambda m=m, make=make: make(m), start, number % 3 > 0) for m in (theirs, sessinit))
        np.testing.assert_equal(actual, expected)
        assert not np.array_equal(actual[scope + "conv0/W"], start[scope + "conv0/W"])
        assert type(make(sessinit)).__name__ == type(make(theirs)).__name__
    # Variables on both sides of the prefix. tensorpack's Saver cannot give one entry to two.
    start = {("net/" if rng.random() < 0.5 else "") + name: value for name, value in sample().items()}
    for kind in ("SaverRestore", "SaverRestoreRelaxed"):
        makers = [functools.partial(getattr(m, kind), path, "net", ["x"][: number % 2]) for m in (theirs, sessinit)]
        np.testing.assert_equal(*(outcome(make, start, True) for make in makers))
    written = {}
    for module in (varmanip, sessinit):
        module.save_checkpoint_vars({"rate": [0.1, 2.0], "step": number}, f"{folder}/numbers")
        written[module] = {name: (v.dtype, v) for name, v in module.load_checkpoint_vars(f"{folder}/numbers").items()}
    np.testing.assert_equal(*written.values())
    np.savez(f"{folder}/dumped.npz", **loose)
    dumped = sessinit.load_checkpoint_vars(f"{folder}/dumped.npz")
    np.testing.assert_equal(dict(dumped), varmanip.load_checkpoint_vars(f"{folder}/dumped.npz"))
    np.testing.assert_equal({name: dumped[name] for name in loose}, loose)
    start = sample()
    expected = outcome(lambda: theirs.SmartInit([path, second]), start, True)
    for chain, a, b in (
        (theirs, sessinit, theirs),
        (sessinit, theirs, sessinit),
        (sessinit, sessinit, theirs),
    ):
        mixed = chain.ChainInit([a.SmartInit(path), b.SmartInit(second)])
        np.testing.assert_equal(outcome(lambda mixed=mixed: mixed, start, True), expected)
    np.testing.assert_equal(sessinit.load_chkpt_vars(path), varmanip.load_chkpt_vars(path))
    adapters = [module.CheckpointReaderAdapter(tf.train.load_checkpoint(path)) for module in (theirs, sessinit)]
    answers = [
        (
            a.get_variable_to_shape_map(),
            a.has_tensor("x"),
            a.has_tensor("x:0"),
            a.get_real_name("x:0"),
            a.get_tensor("x:0"),
        )
        for a in adapters
    ]
    np.testing.assert_equal(*answers)


def trained(make_init, names, scope=""):
    """The values of a graph with Adam and moving averages, after a load or else after two steps."""
    with tf.Graph().as_default(), tf.Session() as session:
        weights = [tf.Variable(np.full(2, len(name), "f4"), name=scope + name) for name in names]
        step = tf.train.AdamOptimizer(0.1).minimize(tf.add_n([tf.reduce_sum(w**3) for w in weights]))
        average = tf.train.ExponentialMovingAverage(0.5).apply(weights)
        session.run(tf.global_variables_initializer())
        for op in [] if make_init else [step, average] * 2:
            session.run(op)
        if make_init:
            make_init().init(session)
        return session.run({variable.op.name: variable for variable in tf.global_variables()})


def logged(make_init, start):
    """The records of the logger that a run's log.log gets."""
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("tensorpack").addHandler(handler)
    outcome(make_init, start, True)
    logging.getLogger("tensorpack").removeHandler(handler)
    return [(record.levelno, record.getMessage()) for record in handler.buffer]


def around_the_load(number):
    names, path = list(rng.choice(["conv0/W", "conv0/b", "fc/W", "x"], 3, replace=False)), f"{folder}/adam{number}/m"
    sessinit.save_checkpoint_vars(stored := trained(None, names), path)
    for scope, kind in (("", "SaverRestore"), ("", "SaverRestoreRelaxed"), ("net/", "SaverRestore")):
        makers = [functools.partial(getattr(m, kind), path, scope[:-1] or None) for m in (theirs, sessinit)]
        np.testing.assert_equal(*(trained(make, names, scope) for make in makers))
    start = {name: np.zeros(2, "f4") for name in (*names[:2], "new_head")}
    for module, error in ((theirs, AssertionError), (sessinit, sessinit.SessInitError)):
        make = functools.partial(module.SaverRestore, path, "teacher")
        with np.testing.assert_raises_regex(error, "(?i)restore conflict"):
            outcome(make, {**start, "teacher/" + names[0]: np.zeros(2, "f4")}, True)
        records = logged(functools.partial(module.SaverRestore, path), start)
        warnings = [text for level, text in records if level == logging.WARNING]
        assert [sum(name in text for text in warnings) for name in ("new_head", names[2])] == [1, 1], warnings
        assert any(path in text for _, text in records)
    for name in (*stored, *NAMES, "EMA/cost", "tower/EMA/cost", "AccumGrad/counter:0", "w/Adadelta_1", "w/Adam_2"):
        assert sessinit.is_training_name(name) == varmanip.is_training_name(name), name
        for scopes in ((None, None), ("fc", None), ("conv", "net")):
            assert sessinit.get_savename_from_varname(name, *scopes) == varmanip.get_savename_from_varname(
                name, *scopes
            )


def epochs_run(max_epoch, **options):
    import tensorpack as tp

    seen = []
    with tf.Graph().as_default():
        trainer = tp.Trainer()
        trainer.train_op = tf.get_variable("w", ()).assign_add(1.0).op
        note = tp.CallbackFactory(trigger=lambda callback: seen.append(callback.epoch_num))
        callbacks = [tp.ModelSaver(checkpoint_dir=f"{folder}/run"), note]
        init = sessinit.AutoResume(f"{folder}/run")
        trainer.train(callbacks, [], tp.tfutils.sesscreate.NewSessionCreator(), init, 2, max_epoch=max_epoch, **options)
    return seen


assert (epochs_run(2), epochs_run(3)) == ([1, 2], [3])
with np.testing.assert_raises_regex(sessinit.SessInitError, "starting_epoch=4"):
    epochs_run(5, starting_epoch=2)
for case in range(8):
    one_case(case)
for case in range(3):
    around_the_load(case)
assert sessinit.get_all_checkpoints(folder) == varmanip.get_all_checkpoints(folder)
assert isinstance(made_before_tensorpack, theirs.SessionInit)
print("agreed")
