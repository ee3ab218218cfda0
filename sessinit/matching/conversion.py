"""Applying `layout` and `transform` to a pair."""

from collections.abc import Mapping

from sessinit.core.live import Variable
from sessinit.core.value import Value
from sessinit.matching.patterns import Patterns
from sessinit.matching.plan import Pair, Plan
from sessinit.transforms import torch_values
from sessinit.transforms.regroup import Regroup
from sessinit.transforms.steps import apply_step
from sessinit.transforms.torch_layout import is_matrix
from sessinit.transforms.torch_values import Conversion


class Converter:
    def __init__(self, plan: Plan) -> None:
        self.plan, options = plan, plan.options
        self.kinds: Mapping[str, str] = options.layout if isinstance(options.layout, Mapping) else {}
        self.layouts = Patterns(self.kinds)
        self.transforms = Patterns(p for p, how in options.transform.items() if not isinstance(how, Regroup))
        self.transformed: set[Variable] = set()

    def __call__(self, pair: Pair, names: list[str]) -> Value | None:
        """The converted value, or None after telling the plan why there is none. `names` are what patterns see."""
        variable, value = pair.variable, pair.values[0]
        label = self.plan.listing.entries[value.entries[0]].label
        transforms = self.transforms.matching(names)
        target = tuple(size or 0 for size in variable.shape or ())
        convert = self._layout_of(pair, names)
        if convert is None and is_matrix(value.shape) and not transforms:
            self.plan.fault(
                variable,
                f"'{label}' is a PyTorch matrix, and no layer of a known kind says how to turn it. "
                f'State it: layout={{"{variable.name}": "linear"}} (or "conv", "conv_transpose", "depthwise"), '
                'or "tensorflow" to take it as stored.',
            )
            return None
        try:
            value = convert(target, *pair.values) if convert else value
        except (ValueError, IndexError) as error:
            self.plan.misfit(variable, f"'{label}' {value.shape} cannot be converted: {error}")
            return None
        for pattern in transforms:
            self.transformed.add(variable)
            try:
                value = apply_step(self.plan.options.transform[pattern], value, target)
            except Exception as error:
                self.plan.fault(variable, f"transform '{pattern}' does not apply to {value.shape}: {error}.")
                return None
        return value

    def _layout_of(self, pair: Pair, names: list[str]) -> Conversion | None:
        if not pair.recipe:
            return torch_values.as_stored
        stated = [self.kinds[pattern] for pattern in self.layouts.matching(names)]
        # A vector has no layout, so its layer's own recipe, such as taking a third of it, still applies.
        if not stated or stated[-1] == torch_values.BY_LAYER or len(pair.values[0].shape or ()) < 2:
            return pair.recipe.convert
        return torch_values.KINDS[stated[-1]]
