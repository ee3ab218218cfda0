"""Model folders as the Hugging Face Hub lays them out, and hf:// paths."""

import re
from collections.abc import Collection
from urllib.parse import unquote

from sessinit.core.errors import SessInitError, file_error, some
from sessinit.sources import runs, shard_index

SCHEME = "hf://"
PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "tf_model.h5",
    "model.weights.h5",
    "model.weights.json",
)
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/pr/[0-9]+|[^/]+))?(?:/(.*))?")


def preferred(names: Collection[str]) -> str | None:
    return next((name for name in PREFERENCE if name in names), None)


def download(address: str) -> str:
    """Fetch the weight files that the address needs, and return the local path to open."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise file_error(address, "is no Hub address", "Write hf://owner/name[@revision][/file].")
    try:
        import huggingface_hub
    except ImportError as error:
        raise file_error(address, "needs the hub extra", "Install it with: pip install huggingface_hub") from error
    repository, revision, wanted = match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/")

    def fetch(name: str) -> str | None:
        try:
            return str(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        except huggingface_hub.utils.EntryNotFoundError:
            return None

    try:
        # Asking for files by name, unlike listing the repository, also works offline from the cache.
        folder = wanted + "/" if wanted else ""
        for name in [wanted] * bool(wanted) + [folder + name for name in PREFERENCE]:
            if path := fetch(name):
                break
        else:
            listed = huggingface_hub.list_repo_files(repository, revision=revision)
            weights = [name for name in listed if name.startswith(folder) and name.endswith(runs.WEIGHT_SUFFIXES)]
            if len(weights) != 1 or not (path := fetch(name := weights[0])):
                raise file_error(
                    address,
                    f"names no single weight file (there is: {some(weights or listed, 20)})",
                    "Add /<file>.",
                )
        if name.endswith(".json"):
            for shard in shard_index.shard_names(shard_index.read_index(path)):
                fetch(name[: name.rfind("/") + 1] + shard)
        return path
    except SessInitError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise file_error(
            address, f"cannot be fetched: {cause}", "Check the name, the network and your login."
        ) from error
