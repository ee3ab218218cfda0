"""Bounds on what a file may declare. Each is far above real use; docs/guarantees.md lists them."""

from sessinit.core.errors import file_error

MIB = 1 << 20

HEADER_BYTES = 256 * MIB
ENTRIES = 2_000_000
DEPTH = 100
RANK = 32
# Small tensors of zeros do compress this well, so the ratio only counts past EXPANDED_BYTES.
COMPRESSION_RATIO = 1000
EXPANDED_BYTES = 256 * MIB


def require(path: str, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise file_error(
            path,
            f"its {what} is {amount:,}, past the limit of {limit:,}",
            "The file is probably damaged; if it is sound, save it again in smaller or flatter parts.",
        )


def require_plausible_expansion(path: str, name: str, stored: int, expanded: int) -> None:
    if expanded > max(EXPANDED_BYTES, stored * COMPRESSION_RATIO):
        raise file_error(
            path,
            f"'{name}' would expand from {stored:,} to {expanded:,} bytes, past the compression ratio "
            f"limit of {COMPRESSION_RATIO}",
            "If the file is sound, save it again without compression.",
        )
