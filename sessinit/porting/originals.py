"""Running the original, and getting the model ready to run beside it."""

import numpy as np

from sessinit.core.errors import SessInitError
from sessinit.porting import keras_original, torch_original
from sessinit.porting.inputs import Inputs, require_telling
from sessinit.porting.recording import Recording
from sessinit.porting.running import Runner, default_inputs
from sessinit.targets import libraries


def record(original: object, inputs: object) -> Recording:
    given = Inputs.of(inputs)
    require_telling(given)
    try:
        recording = (torch_original if libraries.is_torch_module(original) else keras_original).record(original, given)
    except SessInitError:
        raise
    except Exception as error:
        raise SessInitError(
            f"The original cannot run on the example: {type(error).__name__}: {error!s:.600}"
        ) from error
    arrays = [output.array for output in recording.outputs]
    if not all(np.isfinite(array).any() and not np.isnan(array).any() for array in arrays):
        raise SessInitError("The example is too poor to prove anything: the original's outputs hold NaN.")
    if not any(array.any() and (array.size == 1 or np.ptp(array) > 0) for array in arrays):
        raise SessInitError("The example is too poor to prove anything: the original's outputs do not vary.")
    return recording


def runner_for(model: object, recording: Recording, inputs: object, model_inputs: object) -> Runner:
    if model_inputs is not None or not libraries.is_layer(model):
        return Runner(model, Inputs.of(model_inputs))
    return Runner(model, default_inputs(model, Inputs.of(inputs), recording.convolved))
