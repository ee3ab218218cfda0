"""What a PyTorch model's config.json declares about its quantised weights."""

import contextlib
import json
from typing import Any

from sessinit.core import dtypes
from sessinit.sources import files
from sessinit.sources.source import Source, parsing


def describe(source: Source) -> None:
    """Note the `method` and the possible `blocks` on each tensor of codes, and on their scales."""
    narrow = {
        dtype for dtype in {e.dtype for e in source.entries.values()} if dtype.startswith(("float8", "int8", "uint8"))
    }
    codes = [e for e in source.entries.values() if e.dtype in narrow and len(e.shape) > 1] if narrow else []
    codes += [entry for entry in source.entries.values() if entry.label.endswith("weight_scale")]
    if not codes:
        return
    declared = _declared(source.path) if source.files else {}
    for entry in codes:
        entry.settings = declared or entry.settings
        order = source.entries.get(entry.name + "_format")  # bitsandbytes: 0 is row by row, and the rest are a GPU's
        if order and order.shape == () and dtypes.kind(order.dtype) == "int" and source.read(order.name):
            entry.settings = {"method": "bitsandbytes in a GPU's tile order"}


def _declared(path: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError), parsing(path, "the config"):  # the signature of names then has to do
        if not files.is_available(beside := files.beside(path, "config.json")):
            return {}
        with files.File(beside) as file:
            model = json.loads(file.read_text())
        config = model.get("quantization_config") or model.get("text_config", {}).get("quantization_config")
        if not config:
            return {}
        groups = (config.get("config_groups") or {}).values()  # that of a preset is only a list of layers
        schemes = [group.get("weights") or {} for group in groups if isinstance(group, dict)]
        blocks = [config.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
        blocks += [(1, scheme["group_size"]) for scheme in schemes if scheme.get("group_size")]
        method = str(config.get("quant_method", ""))
        return {
            "method": f"{method} with rotated weights" if config.get("transform_config") else method,
            "blocks": sorted({tuple(map(int, block)) for block in blocks if block and min(block) > 0}),
        }
    return {}
