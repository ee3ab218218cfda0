"""Why two models differ where they first do.

A cause is stated only if it has been checked. There are three ways to check, each a module:

1. `stated`: both sides state a setting, a shape or a weight, and the two differ.
2. `arithmetic`: the recorded values stand in a known relation, such as an activation or a scale.
3. `experiments`: with one call changed, the model agrees with the original. `attention` is one such experiment.

A check yields nothing if it finds nothing. The first finding counts, so the specific checks come first.
"""

import itertools

import numpy as np

from sessinit.porting.causes import arithmetic, attention, experiments, stated
from sessinit.porting.causes.gap import Finding, Gap

_BETWEEN_LAYERS = [
    stated.recent_layers,
    experiments.other_indices,
    arithmetic.activation_at_another_place,
    arithmetic.activation,
    arithmetic.border,
    experiments.operations,
    arithmetic.pooling,
    experiments.changed_calls,
    experiments.exchanged_layers,
    arithmetic.order,
    arithmetic.other_value,
    experiments.layer_of_the_original_alone,
    stated.layer_of_the_model_alone,
    attention.other_setting,
    arithmetic.merge,
    arithmetic.linear,
    experiments.linear_before_an_operation,
    arithmetic.activation_before_a_sum,
    arithmetic.activation_of_a_branch,
    arithmetic.last_step,
    arithmetic.other_result,
    stated.unloaded_parameters,
    stated.layers_passed_over,
]


@np.errstate(all="ignore")  # checks try functions on values that may overflow or be masks
def before(gap: Gap) -> Finding:
    """Explain a difference that arises after the last layer that agrees."""
    return next((finding for check in _BETWEEN_LAYERS for finding in check(gap)), None) or gap.unexplained()


@np.errstate(all="ignore")
def within(gap: Gap) -> Finding:
    """Explain a layer that is given the original's values, and gives others."""
    paired = gap.at
    assert paired
    name, use = paired.layer.name, paired.use
    if use is None:
        cause = f"Only the model runs {name}: the original has no layer of its kind left."
        return Finding(name, cause, "Remove it, or ignore= it if it is new.")
    findings = itertools.chain(
        stated.other_sequence(paired, use, gap),
        stated.shapes(paired, use),
        stated.weights(paired, use),
        stated.parameters_and_settings(paired, use, gap),
        experiments.reversed_inputs(gap),
        arithmetic.order(gap),
        experiments.training_mode(paired.layer, use, gap),
        arithmetic.transposed_input(paired.layer, use, gap),
    )
    # Inputs count as equal in any layout, so their order has not been checked.
    cause = f"{name} has the weights of {use.name}, and gives other values. It computes something else, or its input"
    cause += " is laid out otherwise."
    return next(findings, Finding(name, cause, is_checked=False))
