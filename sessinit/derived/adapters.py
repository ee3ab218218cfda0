"""A base with a LoRA adapter, as one source."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from sessinit.core.errors import SessInitError, file_error
from sessinit.core.stored import SavedAdapter
from sessinit.sources.locate import Location
from sessinit.sources.source import Source
from sessinit.sources.weights import Origin


@dataclass(frozen=True)
class WithAdapter:
    base: Origin
    adapter: Location
    apply: Callable[[Source, Source], None]  # changes the base: `peft_merge.merge` or `add_keras_factors`

    def open(self) -> Source:
        with contextlib.ExitStack() as opened:
            base, adapter = opened.enter_context(self.base.open()), opened.enter_context(self.adapter.open())
            self.apply(base, adapter)
            opened.pop_all()
        base.adopt(adapter)
        base.path = f"{base.path} with {adapter.path}"
        return base


def add_keras_factors(base: Source, adapter: Source) -> None:
    """Those of a .lora.h5 file. `decoding/lora.py` merges them in the load, where a model says whose each is."""
    if not adapter.adapters:
        raise file_error(adapter.path, "holds no LoRA factors", "Pass what save_lora_weights wrote.")
    if base.adapters:
        raise SessInitError(f"{base.path} has LoRA factors of its own. Load a chain of the two instead.")
    for number, *factors, scale in adapter.adapters:
        a, b = (base.add(entry.name, adapter.tensors[entry.name]) for entry in factors)
        base.adapters.append(SavedAdapter(number, a, b, scale))
    base.needs_a_model = (
        "Only a model tells which layer each factor of a .lora.h5 file belongs to. Load this into one first."
    )
