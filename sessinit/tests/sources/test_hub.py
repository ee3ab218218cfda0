"""hf:// addresses, through the real client, against a hub of our own on loopback."""

import hashlib
import http.server
import json
import re
import sys
import threading

import pytest

from sessinit import SessInitError, open_weights, save_checkpoint_vars
from sessinit.tests import samples
from sessinit.tests.helpers import python

PROGRAM = """
import json, sys, sessinit

def names(address):
    try:
        return sorted(sessinit.open_weights(address))
    except sessinit.SessInitError as error:
        return str(error)

print(json.dumps([names(address) for address in sys.argv[1:]]))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        root, path = self.server.root, self.path.partition("?")[0]
        status, data, headers = 404, b"", {"X-Error-Code": "EntryNotFound"}
        if listing := re.match(r"/api/models/owner/(\w+)", path):
            names = [str(file.relative_to(root / listing[1])) for file in (root / listing[1]).rglob("*.*")]
            rows = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in names]
            status, data, headers = 200, json.dumps(rows).encode(), {}
        elif match := re.fullmatch(r"(/datasets)?/owner/(\w+)/resolve/\w+/(.*)", path):
            file = root / match[2] / match[3]
            if match[3] in self.server.forbidden:
                status, headers = 403, {}
            elif file.is_file() and bool(match[1]) == (match[2] == "data"):
                status, data = 200, file.read_bytes()
                headers = {"ETag": hashlib.sha1(data).hexdigest()}
                self.server.fetched += [file.name] * (self.command == "GET")
        self.send_response(status)
        for header in {"X-Repo-Commit": "a" * 40, "Content-Length": len(data), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, server.forbidden = tmp_path, [], []
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        server.open = lambda *addresses, **more: json.loads(python("-c", PROGRAM, *addresses, env=env | more).stdout)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_fetches_only_the_weight_files_and_caches_them(hub, tmp_path):
    samples.write("sharded safetensors", tmp_path / "name").rename(tmp_path / "name/model.safetensors.index.json")
    (tmp_path / "name/pytorch_model.bin").write_text("not needed")
    assert hub.open("hf://owner/name", "hf://owner/name@v1/shard-a") == [sorted(samples.NAMES), ["a/bias", "a/kernel"]]
    assert hub.fetched == ["model.safetensors.index.json", "shard-a", "shard-b"]


def test_what_loaded_once_loads_offline(hub, tmp_path):
    for path in ("ckpt/m.ckpt", "saved/variables/variables", "sub/unet/other.safetensors", "data/m.npz"):
        save_checkpoint_vars({"w": 1.0}, tmp_path / path)
    (tmp_path / "saved/saved_model.pb").write_bytes(b"\x08\x01\x12\x01\n")
    tails = ["owner/ckpt/m.ckpt", "owner/ckpt", "owner/saved", "models/owner/sub/unet", "datasets/owner/data/m.npz"]
    addresses = [f"hf://{tail}" for tail in tails]
    assert hub.open(*addresses) == hub.open(*addresses, HF_HUB_OFFLINE="1") == [["w"]] * len(tails)


def test_a_keras_model_comes_with_its_config_and_assets(hub, tmp_path):
    (tmp_path / "name/assets/layers/lookup").mkdir(parents=True)
    samples.keras_model().save_weights(str(tmp_path / "name/model.weights.h5"))
    for name, text in (("config.json", "{}"), ("assets/layers/lookup/vocabulary.txt", "a"), ("README.md", "")):
        (tmp_path / "name" / name).write_text(text)
    assert isinstance(hub.open("hf://owner/name")[0], list)
    assert hub.fetched == ["model.weights.h5", "config.json", "vocabulary.txt"]


def test_a_failed_request_does_not_load_another_file(hub, tmp_path):
    save_checkpoint_vars({"w": 1.0}, tmp_path / "two/model.safetensors")
    (tmp_path / "two/pytorch_model.bin").write_bytes((tmp_path / "two/model.safetensors").read_bytes())
    hub.forbidden.append("model.safetensors")
    assert "403" in hub.open("hf://owner/two")[0]


def test_without_the_extra_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SessInitError, match="pip install huggingface_hub"):
        open_weights("hf://owner/name")
    with pytest.raises(SessInitError, match="hf://owner/name"):
        open_weights("hf://name")
