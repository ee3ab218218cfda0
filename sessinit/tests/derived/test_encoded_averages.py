import numpy as np
import pytest

from sessinit import SessInitError, SmartInit, average
from sessinit.tests.helpers import KERASES, refused


def state(torch, change, seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(6, 6), "head": torch.nn.Linear(6, 2)})
    change(model["fc"])
    return model.state_dict()


@pytest.mark.parametrize("scheme", ["pruning", "hook", "parametrisation"])
def test_masks_and_spectral_vectors_have_no_mean(scheme):
    torch, prune = pytest.importorskip("torch"), pytest.importorskip("torch.nn.utils.prune")
    change = {
        "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        "hook": torch.nn.utils.spectral_norm,
        "parametrisation": torch.nn.utils.parametrizations.spectral_norm,
    }[scheme]
    keras = next(iter(KERASES.values()))
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(6, name="fc"), keras.layers.Dense(2, name="head")])
    first, second = state(torch, change, 0), state(torch, change, 1)
    with refused(model, "pruning mask|spectral norm's vector"):
        SmartInit(average([first, second])).init(model)
    SmartInit(average([first, second]), ignore="fc").init(model)
    np.testing.assert_allclose(model.get_weights()[2].T, (first["head.weight"] + second["head.weight"]) / 2, 1e-6)
    SmartInit(first).init(model)
    kernel = model.get_weights()[0]
    SmartInit(average([first, first]), strict=True).init(model)
    np.testing.assert_array_equal(model.get_weights()[0], kernel)


def test_packed_codes_have_no_mean():
    packed = {"fc.weight": np.ones((8, 1), "uint8"), "fc.weight.absmax": np.ones(1, "float32")}
    with pytest.raises(SessInitError, match="quantised codes"):
        average([packed, packed])
