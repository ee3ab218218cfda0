"""A live model, session or PyTorch module as a source."""

import pytest
import tensorflow as tf

from sessinit import SmartInit
from sessinit.tests import models
from sessinit.tests.helpers import assert_close, assert_same, fresh, noise, randomise, session_of, values_of


@pytest.mark.parametrize("name", models.BUILDERS)
def test_a_live_model_is_copied(keras, writer, name):
    build, inputs = models.BUILDERS[name]
    teacher, student = randomise(build(writer)), build(keras)
    for layer in teacher.layers:
        getattr(layer, "finalize_state", bool)()
    SmartInit(teacher, strict=True).init(student)
    assert_close(student(inputs), expected := teacher(inputs))
    randomise(teacher)
    assert_close(student(inputs), expected)


def test_a_live_session_and_a_live_torch_module(keras, torch):
    with session_of(lambda: tf.compat.v1.get_variable("w", (3,))) as (session, variable):
        SmartInit(session).init(model := fresh(w=(3,)))
        assert_same(values_of(model), [session.run(variable)])
    module, model, x = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 3)}), models.stack(keras, "fc"), noise(2, 3)
    SmartInit(module, strict=True).init(model)
    assert_close(model(x), module["fc"](torch.tensor(x)).tanh().detach())
