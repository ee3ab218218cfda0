"""hf:// addresses: fetching the weight files that one needs into the Hub's own cache."""

import contextlib
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from sessinit.core.errors import SessInitError, file_error, raise_alone, some
from sessinit.sources import extras, runs, sniff
from sessinit.sources.exported import gguf_files
from sessinit.sources.keras.readers import TASK_FILE, WEIGHTS_MEMBER
from sessinit.sources.tensorflow import bundle

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"hf://(?:(model|dataset|space)s/)?([\w.-]+/[\w.-]+)(?:@(refs/(?:pr/[0-9]+|convert/\w+)|[^/]+))?(?:/(.*))?"
)
_VARIABLES, _GRAPH = "variables/variables.index", "saved_model.pb"


def download(address: str, *names: str) -> str:
    """The local path of the weights at the address, or of the first of `names` that its folder has."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise file_error(address, "is no Hub address", "Write hf://owner/name[@revision][/file].")
    repository = _Repository(address, match[1], match[2], match[3] and unquote(match[3]))
    wanted = (match[4] or "").strip("/")
    try:
        if not names:
            return repository.weights(wanted)
        if path := next(filter(None, (repository.fetch(f"{wanted}/{name}".lstrip("/")) for name in names)), None):
            return path
        raise file_error(address, f"has no {names[0]}")
    except SessInitError:
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        # The client's error may quote the signed address that the Hub redirected to.
        raise_alone(file_error(address, f"cannot be fetched: {cause}", "Check the name, the network and your login."))


class _Repository:
    def __init__(self, address: str, kind: str | None, name: str, revision: str | None) -> None:
        self._hub = extras.library("huggingface_hub", address, "an hf:// address")
        self._address, self._name, self._where = address, name, {"repo_type": kind, "revision": revision}

    def fetch(self, name: str) -> str | None:
        """None only if the file is known to be absent. A failed request says nothing of that."""
        from huggingface_hub import constants, errors

        try:
            path = str(self._hub.hf_hub_download(self._name, name, **self._where))
        except errors.LocalEntryNotFoundError:
            known = self._hub.try_to_load_from_cache(self._name, name, **self._where)
            if known is None and not constants.HF_HUB_OFFLINE:
                raise
            return None
        except errors.EntryNotFoundError:
            return None
        except (FileExistsError, NotADirectoryError) as error:
            # Older clients fail to note that a file is absent once they have noted the same of its folder's name.
            if isinstance(error.__context__, errors.EntryNotFoundError):
                return None
            raise
        return path if os.path.isfile(path) else None  # the cache also answers for a folder

    def _listing(self) -> list[str]:
        try:
            return list(self._hub.list_repo_files(self._name, **self._where))
        except Exception as error:
            if getattr(error, "response", None) is not None:
                raise
        # Nobody answers, so what was cached is all that there is.
        top = self._hub.snapshot_download(self._name, local_files_only=True, allow_patterns=[], **self._where)
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
        return [os.path.relpath(path, top).replace(os.sep, "/") for path in paths]

    def weights(self, wanted: str) -> str:
        folder = wanted and wanted + "/"
        likely = [folder + name for name in (*runs.PREFERENCE, _VARIABLES, _GRAPH)]
        if wanted.endswith(_GRAPH):
            likely = [wanted.removesuffix(_GRAPH) + _VARIABLES, wanted]
        elif wanted:
            prefix = runs.prefix_of(wanted)
            likely = [*([wanted] if prefix == wanted else []), prefix + ".index", *likely]
        # Asking by name also works where the repository cannot be listed.
        name = next((name for name in likely if self.fetch(name)), None) or self._only_one(folder)
        path = self._with_its_parts(gguf_files.first_part(name))
        with _if_allowed():
            if name.startswith(folder + "model.weights.") and self.fetch(folder + TASK_FILE):
                return os.path.dirname(path)
        return path

    def _only_one(self, folder: str) -> str:
        listed = [name for name in self._listing() if name.startswith(folder)]
        for suffixes in ((".index.json", ".weights.json"), (".index", *runs.WEIGHT_SUFFIXES), runs.EXPORT_SUFFIXES):
            found = sorted({gguf_files.first_part(name) for name in listed if name.endswith(suffixes)})
            if len(found) == 1:
                return found[0]
            if found:
                break
        cause = f"names no single weight file (there is: {some(found or listed, 20) or 'nothing'})"
        raise file_error(self._address, cause, "Add /<file>.")

    def _with_its_parts(self, name: str) -> str:
        path = self.fetch(name)
        if path is None:
            raise file_error(self._address, f"has no {name}")
        folder = name[: name.rfind("/") + 1]
        if name.endswith(".index"):
            parts = [os.path.basename(shard) for shard in bundle.shard_paths(path.removesuffix(".index"))]
        else:
            parts = [] if name.endswith(_GRAPH) or runs.is_state_file(path) else sniff.parts_of(path)
        for part in parts:
            self.fetch(folder + part)
        with _if_allowed():
            self._fetch_what_describes(name, folder)
        if name.endswith(_VARIABLES) and self.fetch(name.removesuffix(_VARIABLES) + _GRAPH):
            return os.path.dirname(os.path.dirname(path))
        return path

    def _fetch_what_describes(self, name: str, folder: str) -> None:
        """The files beside the weights that a load from a folder would read too."""
        if name.endswith(".index"):
            self.fetch(name.removesuffix(".index") + ".meta")
        elif self.fetch(folder + "config.json") and name == folder + WEIGHTS_MEMBER:
            for asset in self._listing():
                if asset.startswith(folder + "assets/"):
                    self.fetch(asset)


@contextlib.contextmanager
def _if_allowed() -> Iterator[None]:
    """A mirror of the Hub may serve only weights, and list nothing."""
    try:
        yield
    except Exception as error:
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if not any(getattr(response, "status_code", None) in (403, 404) for response in responses):
            raise
