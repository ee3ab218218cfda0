"""Giving each pair the value that its layer expects."""

import re
from dataclasses import replace

from sessinit.core import dtypes, roles
from sessinit.core.conversions import Flip
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Layer, Variable
from sessinit.core.stored import THEANO, Entry
from sessinit.core.value import Derived, Value, convert, known_shape, substitute
from sessinit.core.warnings import Warn
from sessinit.matching.converter import Converter
from sessinit.matching.decoding import cells, quantised
from sessinit.matching.decoding.siblings import Siblings
from sessinit.matching.pairing import Pair, Pairing, Request
from sessinit.transforms import factors
from sessinit.transforms.encodings import SpectralNorm

_LORA = re.compile(r"(.*?)[./]lora_(?:[AB]|embedding_[AB]|(?:kernel|embeddings)_[ab]|down|up)(?:[./]\w+){0,2}")
_TF1_GRU = re.compile(r"gru_cell/(gates|candidate)/")


def interpret(request: Request, pairing: Pairing) -> None:
    """Changes the pairs. What cannot be converted becomes a doubt, which only `ignore` settles."""
    _Interpreter(request, pairing).run()


class _Interpreter:
    def __init__(self, request: Request, pairing: Pairing) -> None:
        self.request, self.pairing = request, pairing
        self.siblings, self.converter = Siblings(request.listing), Converter(request, pairing)

    def run(self) -> None:
        pairs: list[Pair] = []
        by_cell: dict[Layer, list[Pair]] = {}
        for pair in self.pairing.pairs:
            layer = pair.variable.layer
            if layer and cells.is_cell(layer) and not pair.recipe:
                by_cell.setdefault(layer, []).append(pair)
            elif meant := self._weight(pair):
                pairs.append(meant)
        self.pairing.pairs = pairs + [pair for layer, own in by_cell.items() for pair in self._cell(layer, own)]
        if len(self.pairing.pairs) < len(self.request.listing.entries):
            self._explain_the_rest()

    def _is_transformed(self, pair: Pair) -> bool:
        """The user's own conversion then answers for the value."""
        return bool(self.converter.transforms.matching(self.converter.names(pair)))

    def _refuse(self, cause: str, remedy: str, entries: tuple[Entry, ...], variables: tuple[Variable, ...]) -> None:
        cause = f"{some(variable.shown for variable in variables)}: {cause} (from '{entries[0].label}')"
        self.pairing.doubts.append(Fault(Kind.MEANING, cause, remedy, entries=entries, affects=variables))

    def _weight(self, pair: Pair) -> Pair | None:
        variable, value = pair.variable, pair.value
        if value.dtype != variable.dtype and dtypes.kind(variable.dtype) == "float" and variable.role == roles.WEIGHT:
            return self._dequantised(pair)
        if self.request.listing.written_by == THEANO and len(variable.sizes) > 2 and "kernel" in variable.leaf:
            return self._flipped(pair)
        if isinstance(value, Derived) and isinstance(value.conversion, SpectralNorm):
            # The vectors' sizes cannot show the axis where both are equal, but the kind of layer does.
            is_transposed = variable.layer is not None and variable.layer.kind.endswith("transpose")
            if is_transposed and len(set(known_shape(value)[:2])) == 1:
                return replace(pair, value=convert(SpectralNorm(1), *value.inputs))
        return None if self._is_lone_factor(pair) else pair

    def _is_lone_factor(self, pair: Pair) -> bool:
        entry = pair.value
        if not isinstance(entry, Entry) or entry not in self.pairing.names or self._is_transformed(pair):
            return False
        names = (entry.label, self.pairing.names[entry].after)
        was, is_now = (bool(factors.FACTOR.search(name.replace(".", "/"))) for name in names)
        if (
            was
            and not is_now
            and pair.variable.leaf in ("kernel", "embeddings", "w")
            and len(self.siblings.of(entry)) > 1
        ):
            remedy = "Leave the factors' own names as they are, and they are multiplied out."
            self._refuse("that is one factor of a reparametrised weight", remedy, (entry,), (pair.variable,))
            return True
        return False

    def _dequantised(self, pair: Pair) -> Pair | None:
        def exchange(entry: Entry) -> Value:
            is_code = quantised.is_code(entry.dtype) and not entry.untyped
            return (is_code and quantised.dequantised(entry, self.siblings.of(entry), pair.variable)) or entry

        try:
            value = pair.value if self._is_transformed(pair) else substitute(pair.value, exchange)
        except SessInitError as error:
            remedy = "Dequantise it with the library that wrote it, or quantise the model in the same way first."
            self._refuse(f"it is stored as quantised codes, and {error}", remedy, pair.value.entries, (pair.variable,))
            return None
        would_cast = dtypes.kind(value.dtype) == "int" and dtypes.widens(value.dtype, pair.variable.dtype)
        if would_cast and value.shape and not value.untyped and not self._is_transformed(pair):
            remedy = (
                "If they are quantised codes, scale them with transform=. If they are the weights, cast them there."
            )
            self._refuse("it is stored as integers, with no scales", remedy, pair.value.entries, (pair.variable,))
            return None
        return replace(pair, value=value)

    def _flipped(self, pair: Pair) -> Pair:
        self.pairing.warnings.append(Warn.FLIPPED())
        spatial = tuple(range(len(pair.value.shape or ()) - 2))
        return pair if self._is_transformed(pair) else replace(pair, value=convert(Flip(spatial), pair.value))

    def _cell(self, layer: Layer, pairs: list[Pair]) -> list[Pair]:
        values = {pair.variable.leaf: pair.value for pair in pairs}
        entries = tuple(entry for value in values.values() for entry in value.entries)
        try:
            cell = cells.converted(layer, values, self.siblings.of(entries[0]))
        except SessInitError as error:
            if any(map(self._is_transformed, pairs)):
                return pairs
            remedy = "Build the layer as it was saved, or convert its values with transform=."
            self._refuse(str(error), remedy, entries, tuple(layer.own))
            return []
        if cell is None or any(map(self._is_transformed, pairs)):
            return pairs
        if cell.warning:
            self.pairing.warnings.append(cell.warning)
        return [Pair(v, cell.values[v.leaf], pairs[0].reason) for v in layer.own if v.leaf in cell.values]

    def _explain_the_rest(self) -> None:
        """Entries that no pair uses, and that would change what the paired ones mean."""
        telling = [e for e in self.request.listing.weights() if "lora_" in e.label or "gru_cell/" in e.label]
        if not telling:
            return
        pairing = self.pairing
        used = {entry: pair.variable for pair in pairing.pairs for entry in pair.value.entries}
        handed = {entry for handover in pairing.handovers for entry in handover.entries.values()}
        telling = [e for e in telling if e not in used and e not in handed and not self.request.ignores(e)]
        adapted = {match[1] for entry in telling if (match := _LORA.fullmatch(entry.label))}
        bases = [e for e in self.request.listing.weights() if len(e.shape) > 1 and _base_scope(e.label) in adapted]
        filled = pairing.weights()
        unfilled = [v for v in self.request.model.weights() if v not in filled and not self.request.ignores(v)]
        if any(base in used or (unfilled and ".base_layer." in base.label) for base in bases):
            cause = (
                f"it has LoRA factors beside the weights of {some(sorted(adapted), 3)}, and no record of their alpha"
            )
            remedy = (
                "Merge them with merge_lora(base, adapter) or with the library that trained them, or enable LoRA in "
                'the model. For the weights from before the tuning, pass ignore="*lora_*".'
            )
            pairing.faults.append(Fault(Kind.MEANING, cause, remedy))
        if any(_TF1_GRU.search(e.label) for e in telling) and any(
            v.layer and v.layer.kind == "grucell" for v in unfilled
        ):
            cause = "it has TensorFlow 1 GRU cells, whose gates and candidate are fused with the recurrent kernel"
            remedy = "Split them with transform=, into a GRU with reset_after=False; their gates are in the order r,z."
            pairing.faults.append(Fault(Kind.MEANING, cause, remedy))


def _base_scope(label: str) -> str:
    return re.sub(r"([./]base_layer)?[./](weight|kernel|embeddings)$", "", label)
