"""A port as the loader sees it: a source whose pairs come from running both models.

1. `Original.record` runs the original, and gives a `Recording`.
2. `model_inputs.runner_for` finds how the model takes the example, and builds it.
3. `Prover.prove` searches for the pairs and proves them.
4. If equal tensors leave a pair open, both steps are repeated on an original in which those tensors differ.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from sessinit.backends.graph import Replaced
from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.value import substitute
from sessinit.loading import signals
from sessinit.mappings.addresses import digest
from sessinit.matching.pairing import RUN, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.originals import model_inputs
from sessinit.originals.original import Original
from sessinit.originals.recording import Recording
from sessinit.porting import folding, rivals
from sessinit.porting.proof import Proof, Prover
from sessinit.sources.source import Source

_UNREACHED = "the example never reaches it"
_NO_COUNTERPART = "the original has no counterpart for it"
_MOST_REPEATS = 3  # breaking some ties can reveal others


@dataclass
class Port:
    """One load's work: `open` runs the original, `prepare` builds the model, and `pair` runs it."""

    original: object
    inputs: object
    model_inputs: object
    outputs: Sequence[str] | None
    tolerance: float

    def open(self) -> Source:
        with contextlib.ExitStack() as cleanup:
            self._original = Original(self.original, self.inputs, self.outputs, cleanup)
            self._recording = self._record({})
            cleanup.pop_all()  # the load closes the source
        return self._recording.source

    def _record(self, replaced: Replaced) -> Recording:
        recording = self._original.record(replaced)
        floats = (entry for entry in recording.source.weights() if dtypes.kind(entry.dtype) == "float")
        recording.source.digests = {entry: digest(recording.compute(entry)) for entry in floats}
        return recording

    def prepare(self, model: object) -> None:
        with signals.postponed():
            self._runner = model_inputs.runner_for(model, self._recording, self._original.example, self.model_inputs)

    def pair(self, request: Request) -> Pairing:
        recording = self._recording
        del self._recording  # its activations are large
        with signals.postponed():
            try:
                folding.match_norms(recording, self._runner, request.ignores)
                proof = self._prover(recording, request).prove()
                if proof.ties:
                    proof = self._with_ties_broken(proof.ties, recording, request)
            except SessInitError as error:
                proof = Proof(faults=[Fault(Kind.MODEL, str(error))])
        pairing = Pairing("running both models", faults=proof.faults, final=True, interpreted=True)
        if proof.faults:
            return pairing
        # The load has a listing of its own, which may be of a checkpoint around the model.
        listed = {variable.identity: variable for variable in request.model.variables}
        pairing.causes = dict.fromkeys(request.model.weights(), _UNREACHED)
        pairing.causes.update({listed[variable.identity]: _NO_COUNTERPART for variable in proof.visited})
        pairing.pairs = [Pair(listed[variable.identity], value, RUN) for variable, value in proof.values.items()]
        pairing.notes = [*proof.notes, *folding.notes(proof.values)]
        return pairing

    def _prover(self, recording: Recording, request: Request) -> Prover:
        return Prover(self._runner, recording, request.ignores, self.outputs, self.tolerance)

    def _with_ties_broken(self, ties: set[Entry], recording: Recording, request: Request) -> Proof:
        """Prove again with the equal tensors made different, so that the mapping also holds for trained weights."""
        entries = recording.source.entries
        for _ in range(_MOST_REPEATS):
            distinct = self._record(rivals.made_distinct(ties, recording))
            folding.match_norms(distinct, self._runner, request.ignores)
            proof = self._prover(distinct, request).prove()
            if not proof.ties:
                break
            ties |= {entries[entry.name] for entry in proof.ties}
        proof.values = {v: substitute(value, lambda entry: entries[entry.name]) for v, value in proof.values.items()}
        if proof.faults and not any(fault.evidence for fault in proof.faults):
            return proof
        if proof.faults or proof.ties or not self._prover(recording, request).holds(proof):
            cause = (
                f"Nothing shows where {some(sorted(entry.label for entry in ties))} belong, as their values are equal"
            )
            return Proof(
                faults=[Fault(Kind.AMBIGUOUS, cause, "Port from a trained original, or give it random values.")]
            )
        return proof
