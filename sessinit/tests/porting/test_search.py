"""The search alone, on a recording made by hand. It needs only Keras, on any back end.

Without TensorFlow, run this file with --noconftest.
"""

import keras
import numpy as np
import pytest

from sessinit.originals.activations import Activation, Padding
from sessinit.originals.inputs import Inputs
from sessinit.originals.recording import ONLY_OUTPUT, Outputs, Recording, Use
from sessinit.originals.runner import Runner
from sessinit.originals.trial import Trial
from sessinit.porting.claims import Claims
from sessinit.porting.decisions import Evidence
from sessinit.porting.outputs import OutputMatcher
from sessinit.porting.search import Search
from sessinit.sources.python.in_memory import in_memory
from sessinit.sources.source import Source

EXAMPLE = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


def gated_recording(order):
    """Of head(tanh(gate(x)) * up(x)), which runs gate and up in the given order."""
    recording, rng = Recording(Source("<hand-made>", "hand-made")), np.random.default_rng(1)

    def linear(name, x, width):
        weight = rng.normal(size=(width, x.shape[-1])).astype("float32")
        entry, y = recording.source.add(name, in_memory("<hand-made>", name, weight)), x @ weight.T
        time = len(recording.uses)
        recording.uses.append(Use(name, {"weight": entry}, time, True, [Activation(x)], Activation(y)))
        return y

    made = {name: linear(name, EXAMPLE, 6) for name in order}
    output = linear("head", np.tanh(made["gate"]) * made["up"], 3)
    recording.outputs = Outputs({ONLY_OUTPUT: Activation(output)})
    return recording


def gated_model(activation="tanh"):
    x = keras.Input((4,))
    a = keras.layers.Dense(6, activation, use_bias=False, name="a")(x)
    b = keras.layers.Dense(6, use_bias=False, name="b")(x)
    return keras.Model(x, keras.layers.Dense(3, use_bias=False, name="c")(keras.layers.Multiply()([a, b])))


def search(model, recording, ignores=lambda variable: False):
    """The decisions by layer, the excused outputs, and what the model gives with the values that were found."""
    runner = Runner(model, Inputs.of(EXAMPLE), Padding())
    with Trial(runner.target, recording) as trial:
        searching = Search(runner, Claims(recording), trial, OutputMatcher(runner, recording, None), ignores)
        decisions = {runner.name_of(decision.layer): decision for decision in searching.run()}
        return decisions, searching.excused_outputs, runner.run().tensors[ONLY_OUTPUT].array


def counterparts(decisions):
    return {name: each.candidate.claims[0].use.name for name, each in decisions.items() if each.candidate}


@pytest.mark.parametrize("order", [("gate", "up"), ("up", "gate")])
def test_a_later_input_decides_between_layers_that_share_theirs(order):
    recording = gated_recording(order)
    decisions, excused, output = search(gated_model(), recording)
    assert counterparts(decisions) == {"a": "gate", "b": "up", "c": "head"}
    assert not excused
    np.testing.assert_allclose(output, recording.outputs.tensors[ONLY_OUTPUT].array, atol=1e-4)


def test_the_search_ends_and_marks_the_layer_whose_input_no_choice_mends():
    decisions, _, _ = search(gated_model("relu"), gated_recording(("gate", "up")))
    evidence = {name: decision.evidence for name, decision in decisions.items()}
    assert evidence == {"a": Evidence.OUTPUT, "b": Evidence.OUTPUT, "c": Evidence.OTHER_INPUT}


@pytest.mark.parametrize("order", [("gate", "up"), ("up", "gate")])
def test_an_ignored_head_stays_unpaired_and_its_input_still_decides(order):
    decisions, excused, _ = search(gated_model(), gated_recording(order), lambda variable: variable.sizes == (6, 3))
    assert counterparts(decisions) == {"a": "gate", "b": "up"}
    assert (decisions["c"].evidence, excused) == (Evidence.IGNORED, {ONLY_OUTPUT})
