"""PyTorch originals that change themselves when they run, or whose attributes mean something else than usual."""

import numpy as np
import pytest

from sessinit import PortFrom, SessInitError, compare
from sessinit.tests.helpers import assert_close, noise

torch = pytest.importorskip("torch")
nn = torch.nn
ROWS, IMAGES = noise(4, 6) * 4 - 2, noise(2, 3, 6, 6) * 4 - 2


class Around(nn.Module):
    """Its `forward` is `run(self, x)`."""

    def __init__(self, run, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.run = nn.Linear(6, 3), run
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.run(self, x)


def dense(keras):
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)])


def test_a_table_that_renormalises_the_rows_it_reads_is_unchanged_and_no_plain_table(keras):
    torch.manual_seed(0)
    original = nn.Embedding(20, 8, max_norm=1.0)
    before = original.weight.detach().clone()
    model = keras.Sequential([keras.Input((3,), dtype="int32"), keras.layers.Embedding(20, 8)])
    with pytest.raises(SessInitError):
        PortFrom(original, np.array([[1, 2, 3], [4, 5, 6]])).init(model)
    assert torch.equal(original.weight, before)


def test_counters_and_caches_are_left_as_they_were(keras):
    def run(self, x):
        self.steps += 1
        self.last = self.fc(x)
        self.cache.setdefault("scale", torch.ones(3, dtype=x.dtype))
        return self.last * self.cache["scale"]

    original = Around(run, cache={}, steps=nn.Buffer(torch.tensor(0))).bfloat16()
    PortFrom(original, ROWS).init(dense(keras))
    assert original.steps == 0 and not original.cache and not hasattr(original, "last")


def test_an_original_that_merges_its_adapter_for_inference_is_not_left_merged(keras):
    class Adapted(nn.Linear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -0.5 if mode else 0.5
                self.merged = not mode
            return super().train(mode)

    original, model = Adapted(6, 3), dense(keras)
    before = original.weight.detach().clone()
    with pytest.raises(SessInitError, match=r"changes weight.*original\.eval\(\)"):
        PortFrom(original, ROWS).init(model)
    assert torch.equal(original.weight, before) and original.training and not original.merged
    PortFrom(original.eval(), ROWS).init(model)
    assert_close(model.get_weights()[0], before.numpy().T + 0.5, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_buffer(keras, dtype):
    original = Around(
        lambda self, x: torch.sparse.mm(self.edges, self.fc(x)), edges=nn.Buffer(torch.eye(4).to_sparse())
    )
    PortFrom(original.to(dtype), ROWS).init(model := dense(keras))
    assert original.edges.dtype == original.fc.weight.dtype == dtype
    assert_close(model(ROWS), original.float()(torch.tensor(ROWS)).detach(), 1e-5)


@pytest.mark.parametrize("dropout", [True, [0.1, 0.2], "none"])
def test_an_attribute_called_dropout_need_not_be_a_rate(keras, dropout):
    report = PortFrom(Around(lambda self, x: self.fc(x), dropout=dropout), ROWS).init(dense(keras))
    assert not [note for note in report.notes if "dropout" in note]


def test_a_global_attention_mask_is_no_padding(keras):
    class Long(nn.Linear):
        def forward(self, x, global_attention_mask):
            return super().forward(x) * (2 - global_attention_mask[..., None])

    x, model = noise(2, 5, 6), keras.Sequential([keras.Input((5, 6)), keras.layers.Dense(3)])
    with pytest.raises(SessInitError):
        PortFrom(Long(6, 3), (x, np.array([[1, 0, 0, 0, 0]] * 2)), model_inputs=x).init(model)


@pytest.mark.parametrize("groups", [-1, 1])
def test_an_instance_norm_is_a_group_norm_with_a_group_for_each_channel(keras, groups):
    model = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.GroupNormalization(groups, epsilon=0.1)])
    cause = compare(nn.InstanceNorm2d(3, affine=True), model, IMAGES).cause
    assert ("epsilon" if groups == -1 else "groups=3") in cause and "instance norm" not in cause


def test_a_convolution_that_pads_in_its_own_code_does_not_state_its_padding(keras):
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(nn.functional.pad(x, (1, 1, 1, 1)))

    model = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Conv2D(4, 3, padding="same")])
    with pytest.raises(SessInitError) as error:
        PortFrom(Doubled(3, 4, 3), IMAGES).init(model)
    assert "padding" not in str(error.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_original_that_was_made_in_inference_mode(keras, dtype):
    with torch.inference_mode():
        original = nn.Linear(6, 3, dtype=dtype)
    PortFrom(original, ROWS).init(model := dense(keras))
    assert original.weight.dtype == dtype
    assert_close(model.get_weights()[0], original.weight.detach().float().T, 1e-6)


def test_a_parameter_that_is_returned_as_it_is(keras):
    class Policy(keras.Model):
        def __init__(self):
            super().__init__()
            self.fc, self.log_std = keras.layers.Dense(3), self.add_weight(name="log_std", shape=(3,))

        def call(self, x):
            return self.fc(x), self.log_std + 0

    original = Around(lambda self, x: (self.fc(x), self.log_std), log_std=nn.Parameter(torch.tensor([0.5, -1, 2])))
    PortFrom(original, ROWS, strict=True).init(model := Policy())
    assert_close(model.log_std.numpy(), [0.5, -1, 2], 1e-6)


def test_an_original_that_exchanges_a_part_when_it_runs(keras):
    """BigBird does so with its attention, when the sequence is short."""

    def run(self, x):
        self.part = nn.Sequential(*self.part)
        return self.part(x)

    original = Around(run)
    part = original.part = nn.Sequential(original.fc)
    del original.fc
    PortFrom(original, ROWS, strict=True).init(dense(keras))
    assert original.part is part
