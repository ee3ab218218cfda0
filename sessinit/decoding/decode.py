"""Decoding the stored value of each pair into the weight that its layer expects.

1. Each value alone: codes are dequantised, and the kernels of Theano and Keras 1 are turned.
2. The values of each recurrent cell together, since an old layout may split or join them.
3. The values of each quantised layer together, since one float weight gives both its codes and its scales.
"""

from dataclasses import replace

from sessinit.conventions.writers import Structure
from sessinit.core import dtypes, roles
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Layer, Variable
from sessinit.core.value import Derived, Value, convert, known_shape, substitute
from sessinit.core.warnings import Warn
from sessinit.decoding import old_kernels, recurrent_cells, unused_entries
from sessinit.decoding.conversion_options import TURNS, Converter
from sessinit.decoding.entries_by_layer import EntriesByLayer
from sessinit.decoding.quantisation import keras_modes, quantising, schemes
from sessinit.decoding.quantisation.codes import is_code
from sessinit.matching.pairing import Pair, Pairing
from sessinit.matching.request import Request
from sessinit.transforms import factors, flax_layout, torch_layout
from sessinit.transforms.encodings import SpectralNormOfSquare
from sessinit.transforms.steps import FORGET_BIAS


def decode(request: Request, pairing: Pairing) -> None:
    """Changes the pairs. What cannot be converted becomes a doubt, which only `ignore` settles."""
    _Decoder(request, pairing).run()


class _Decoder:
    def __init__(self, request: Request, pairing: Pairing) -> None:
        self.request, self.pairing = request, pairing
        listing = request.listing
        self.by_layer, self.converter = EntriesByLayer(listing.entries.values()), Converter(request, pairing)
        self.lacks_layout = request.options.layout is None and not listing.written_by and not listing.structure
        self.is_legacy_file = listing.structure is Structure.KERAS_NAMES
        self.has_torch_norms = self.lacks_layout and any(
            name.endswith("num_batches_tracked") for name in listing.entries
        )

    def run(self) -> None:
        pairs: list[Pair] = []
        by_cell: dict[Layer, list[Pair]] = {}
        for pair in filter(None, map(self._weight, self.pairing.pairs)):
            layer = pair.variable.layer
            if layer and recurrent_cells.is_cell(layer) and not pair.recipe:
                by_cell.setdefault(layer, []).append(pair)
            else:
                pairs.append(pair)
        pairs += [pair for layer, own in by_cell.items() for pair in self._cell(layer, own)]
        self.pairing.pairs = self._with_quantised_layers(pairs)
        if len(pairs) < len(self.request.listing.entries):
            unused_entries.add_faults(self.request, self.pairing)

    def _has_own_function(self, pair: Pair) -> bool:
        """The user's function then answers for a value that sessinit cannot decode. Our own steps decode nothing."""
        return self.converter.has_step(pair)

    def _refuse(
        self,
        cause: str,
        remedy: str,
        entries: tuple[Entry, ...],
        variables: tuple[Variable, ...],
        kind: Kind = Kind.MEANING,
        skippable: bool = False,
    ) -> None:
        cause = f"{some(variable.shown for variable in variables)}: {cause} (from '{entries[0].label}')"
        self.pairing.doubts.append(Fault(kind, cause, remedy, entries=entries, affects=variables, skippable=skippable))

    def _weight(self, pair: Pair) -> Pair | None:
        """None if the pair is refused."""
        variable, value = pair.variable, pair.value
        if self.lacks_layout and self._is_unturned(pair):
            remedy = 'State it: layout="torch", or layout="tensorflow" to take the matrices as stored.'
            cause = "it has a name of PyTorch's, in a source that states no layout"
            self._refuse(cause, remedy, value.entries, (variable,), Kind.LAYOUT)
            return None
        if value.dtype != variable.dtype and dtypes.kind(variable.dtype) == "float" and variable.role == roles.WEIGHT:
            decoded = self._dequantised(pair, variable)
            if decoded is None:
                return None
            pair = decoded
        if self.is_legacy_file and any(old_kernels.is_kernel(entry, variable) for entry in value.entries[:1]):
            return self._old_kernel(pair)
        if isinstance(value, Derived) and isinstance(value.conversion, SpectralNormOfSquare):
            is_transposed = variable.layer is not None and flax_layout.is_transposed_convolution(variable)
            if is_transposed and len(set(known_shape(value)[:2])) == 1:  # PyTorch's default for such a layer
                return replace(pair, value=convert(SpectralNormOfSquare(1), *value.inputs))
        if self._is_renamed_factor(pair):
            remedy = "Leave the factors' own names as they are, and they are multiplied out."
            self._refuse("that is one factor of a reparametrised weight", remedy, value.entries, (variable,))
            return None
        return pair

    def _is_unturned(self, pair: Pair) -> bool:
        """Whether a matrix that PyTorch named would go as it is into a variable that is not named so."""
        variable = pair.variable
        if len(variable.sizes) < 2 or pair.recipe or any(entry.operand for entry in pair.value.entries):
            return False
        label = pair.value.entries[0].label
        if not torch_layout.has_torch_name(label) and not (self.has_torch_norms and label.endswith("/weight")):
            return False
        if not torch_layout.is_matrix(pair.value.shape) or torch_layout.is_taken_as_stored(variable):
            return False
        return not self.converter.has_step(pair, *TURNS)

    def _is_renamed_factor(self, pair: Pair) -> bool:
        """Whether `rename` has given one factor of a weight, such as weight_v, the name of the whole weight."""
        entry = pair.value
        if not isinstance(entry, Entry) or entry not in self.pairing.names or self._has_own_function(pair):
            return False
        names = (entry.label, self.pairing.names[entry].after)
        was, is_now = (bool(factors.FACTOR.search(name.replace(".", "/"))) for name in names)
        fills_a_matrix = pair.variable.leaf in ("kernel", "embeddings", "w")
        return was and not is_now and fills_a_matrix and len(self.by_layer.of(entry)) > 1

    def _dequantised(self, pair: Pair, weight: Variable) -> Pair | None:
        """`weight`: the pair's variable, or what that would be in floats."""

        def exchange(entry: Entry) -> Value:
            if not is_code(entry.dtype) or entry.untyped:
                return entry
            return schemes.dequantised(self.by_layer.codes(entry, weight)) or entry

        try:
            value = substitute(pair.value, exchange)
        except SessInitError as error:
            if self._has_own_function(pair):
                return pair
            remedy = "Dequantise it with the library that wrote it, or quantise the model in the same way first."
            # Keras's modes are all known, so their codes fail to decode where the layer has another size.
            entries = pair.value.entries
            codes = self.by_layer.codes(entries[0], weight)
            is_misfit, cause = "kernel_scale" in codes.beside, f"it is stored as quantised codes, and {error}"
            if keras_modes.lacks_zero_points(codes):
                is_misfit, cause = False, "its GPTQ or AWQ codes lack their zero points, which Keras 3.15 does not save"
                remedy = "Load the float model's weights, and quantise it again."
            self._refuse(cause, remedy, entries, (pair.variable,), skippable=is_misfit)
            return None
        would_cast = dtypes.kind(value.dtype) == "int" and (
            dtypes.widens(value.dtype, weight.dtype) or weight is not pair.variable
        )
        if would_cast and value.shape and not value.untyped and not self._has_own_function(pair):
            remedy = (
                "If they are quantised codes, scale them with transform=. If they are the weights, cast them there."
            )
            self._refuse("it is stored as integers, with no scales", remedy, pair.value.entries, (pair.variable,))
            return None
        return replace(pair, value=value)

    def _with_quantised_layers(self, pairs: list[Pair]) -> list[Pair]:
        """Codes that come with the layer's own scales stay as they are. Anything else is quantised for the layer."""
        wanted = [pair for pair in pairs if quantising.holds_codes(pair.variable)]
        if not wanted:
            return pairs
        fitting = {pair.variable: pair for pair in pairs if pair.value.shape == pair.variable.sizes}
        replaced: set[Variable] = set()
        made: list[Pair] = []
        for pair in wanted:
            parts = tuple(quantising.parts_of(pair.variable).values())
            if pair.value.dtype == pair.variable.dtype and all(part in fitting for part in parts):
                if quantising.has_ambiguous_width(pair.variable):
                    checked = quantising.with_width_checked(pair, fitting[parts[1]])
                    replaced.update(each.variable for each in checked)
                    made += checked
                continue
            replaced.update(parts)
            left_out = [part for part in parts if self.request.ignores(part)]
            if pair.variable in left_out:
                made.append(pair)
            elif left_out:
                cause = f"its quantised codes mean nothing without {some(part.shown for part in left_out)}"
                self._refuse(cause, "Load or ignore= the layer as a whole.", pair.value.entries, parts)
            else:
                made += self._quantised(pair, parts)
        return [pair for pair in pairs if pair.variable not in replaced] + made

    def _quantised(self, pair: Pair, parts: tuple[Variable, ...]) -> list[Pair]:
        weight = quantising.in_floats(pair.variable)
        decoded = self._dequantised(pair, weight)
        try:
            return quantising.pairs_for(pair.variable, replace(decoded, variable=weight)) if decoded else []
        except SessInitError as error:
            self._refuse(str(error), quantising.LOAD_FIRST, pair.value.entries, parts, Kind.MODEL)
            return []

    def _old_kernel(self, pair: Pair) -> Pair | None:
        """A convolution's kernel, which Theano or Keras 1 may have written. None if it is refused."""
        variable, entry, written_by = pair.variable, pair.value.entries[0], self.request.listing.written_by
        ordering = old_kernels.ordering_of(entry, variable) or self._stated_ordering(pair)
        self.pairing.has_channels_first |= ordering == "th"
        if self._has_own_function(pair):
            return pair
        if not ordering or (ordering == "th" and not pair.recipe and not self.converter.has_step(pair, "transpose")):
            self._refuse_ordering(pair, ordering)
            return None
        if old_kernels.is_flipped(entry, variable, written_by):
            self.pairing.warnings.append(Warn.FLIPPED())
        return replace(pair, value=old_kernels.converted(pair.value, variable, ordering, written_by))

    def _stated_ordering(self, pair: Pair) -> str:
        """The one from which the user's transposition starts, or ""."""
        steps, rank = self.converter.built_in_steps(pair), len(pair.value.entries[0].shape)
        return next((name for name, axes in old_kernels.axes_from(rank).items() if f"transpose {axes}" in steps), "")

    def _refuse_ordering(self, pair: Pair, ordering: str) -> None:
        variable, entry = pair.variable, pair.value.entries[0]
        fits = bool(old_kernels.fitting_orderings(entry, variable))
        axes = old_kernels.axes_from(len(entry.shape))
        if ordering:
            cause = 'Keras 1 saved it with dim_ordering="th", which has the channels first'
            remedy = f"Pass transforms.transpose{axes['th']} for it in transform=."
        else:
            cause = f"nothing shows the dim_ordering of this kernel of Keras 1, whose shape is {entry.shape}"
            cause += "" if fits else f" and fits {variable.shape} in neither"
            ways = " or ".join(f'transforms.transpose{order} for "{name}"' for name, order in axes.items())
            remedy = f"State it in transform=, with {ways}."
        self._refuse(cause, remedy, pair.value.entries, (variable,), Kind.LAYOUT, skippable=not fits)

    def _cell(self, layer: Layer, pairs: list[Pair]) -> list[Pair]:
        values = {pair.variable.leaf: pair.value for pair in pairs}
        entries = tuple(entry for value in values.values() for entry in value.entries)
        own = {pair.variable.leaf for pair in pairs if self._has_own_function(pair)}
        if own and not (own == {"bias"} and recurrent_cells.is_fused(layer, values)):
            return pairs
        is_stated = any(FORGET_BIAS in self.converter.built_in_steps(pair) for pair in pairs)
        is_stated |= bool(own) and not any(entry.settings for entry in entries)  # the function adds the forget bias
        try:
            found = recurrent_cells.converted(layer, values, self.by_layer.of(entries[0]), is_stated)
            recurrent_cells.require_same_gates(layer, entries)
        except SessInitError as error:
            remedy = "Build the layer as it was saved, or convert its values with transform=."
            remedy = error.remedy if isinstance(error, recurrent_cells.CellError) else remedy
            self._refuse(str(error), remedy, entries, tuple(layer.own))
            return []
        if found is None:
            return pairs
        return [Pair(v, found[v.leaf], pairs[0].reason) for v in layer.own if v.leaf in found]
