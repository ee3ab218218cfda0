"""hf:// addresses, through the real client, against a hub of our own on loopback."""

import hashlib
import http.server
import json
import sys
import threading

import pytest

from sessinit import SessInitError, open_weights
from sessinit.tests import samples
from sessinit.tests.helpers import python


def test_fetches_only_the_weight_files_and_caches_them(tmp_path):
    pytest.importorskip("huggingface_hub")
    folder, fetched = tmp_path / "repository", []
    samples.write("sharded safetensors", folder).rename(folder / "model.safetensors.index.json")
    (folder / "pytorch_model.bin").write_text("not needed")

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.removeprefix("/owner/name/resolve/").partition("/")[2]
            data = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if data else 404)
            found = {"ETag": hashlib.sha1(data).hexdigest()} if data else {"X-Error-Code": "EntryNotFound"}
            for header in {"X-Repo-Commit": "a" * 40, "Content-Length": len(data), **found}.items():
                self.send_header(*header)
            self.end_headers()
            return file.name, data

        def do_GET(self):
            name, data = self.do_HEAD()
            fetched.extend([name] * bool(data))
            self.wfile.write(data)

    program = "import json, sys, sessinit; print(json.dumps([list(sessinit.open_weights(a)) for a in sys.argv[1:]]))"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        try:
            whole, part = json.loads(
                python("-c", program, "hf://owner/name", "hf://owner/name@v1/shard-a", env=env).stdout
            )
        finally:
            server.shutdown()
    assert (sorted(whole), sorted(part)) == (sorted(samples.NAMES), ["a/bias", "a/kernel"])
    assert fetched == ["model.safetensors.index.json", "shard-a", "shard-b"]


def test_without_the_extra_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SessInitError, match="pip install huggingface_hub"):
        open_weights("hf://owner/name")
    with pytest.raises(SessInitError, match="hf://owner/name"):
        open_weights("hf://name")
