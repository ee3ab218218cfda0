import shutil

import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, load_checkpoint_vars
from sessinit.tests.helpers import assert_same, noise
from sessinit.tests.servers import serving

KERNEL, BIAS = noise(3, 2), noise(2)


def save(folder, make_bias):
    module = tf.Module()
    module.bias = make_bias(BIAS)
    module.call = tf.function(lambda x: x @ tf.constant(KERNEL, name="kernel") + module.bias, [tf.TensorSpec((1, 3))])
    tf.saved_model.save(module, str(folder))


def test_constants_beside_variables_are_named(tmp_path):
    save(tmp_path, tf.Variable)
    report = SmartInit(tmp_path).init({"bias": tf.Variable(noise(2))})
    assert "no variables: kernel" in " ".join(report.notes)
    shutil.rmtree(tmp_path / "variables")
    with pytest.raises(SessInitError, match="index is missing"):
        SmartInit(tmp_path)


def test_without_variables_the_constants_are_the_weights(tmp_path):
    save(tmp_path, tf.constant)
    SmartInit(tmp_path, strict=True).init(model := {"kernel": tf.Variable(noise(3, 2))})
    assert_same([model["kernel"].numpy()], [KERNEL])
    shutil.rmtree(tmp_path / "variables")
    assert_same(list(load_checkpoint_vars(tmp_path).values()), [BIAS, KERNEL])


def test_in_a_store_that_denies_what_it_does_not_have(tmp_path):
    save(tmp_path / "saved", tf.Variable)
    with serving(tmp_path) as server:
        server.meddle = lambda handler, size: None if (tmp_path / handler.path[1:]).is_file() else 403
        for path in ("saved", "saved/variables/variables"):
            SmartInit(f"{server.url}/{path}", strict=True).init(model := {"bias": tf.Variable(noise(2))})
            assert_same([model["bias"].numpy()], [BIAS])
