"""A web server on loopback, which can be slow, drop connections or lack ranges."""

import contextlib
import http.server
import re
import threading
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    ranges = True
    latency = 0
    bytes_a_second = None  # of each connection

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.sent = []  # the size of each body
        self.meddle = lambda handler, size: None  # may return a status, a status and headers, or "drop"
        self.etag = lambda file, size: f'"{file.stat().st_mtime_ns}"'

    def handle_error(self, *_):
        pass  # a client may hang up


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        time.sleep(self.server.latency)
        file = self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        size = file.stat().st_size if file.is_file() else 0
        wanted = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
        trouble = self.server.meddle(self, (stop - start) * with_body)
        if isinstance(trouble, tuple):
            self.send_response(trouble[0])
            for header in {**trouble[1], "Content-Length": 0}.items():
                self.send_header(*header)
            self.end_headers()
            return
        if isinstance(trouble, int) or not file.is_file():
            self.send_error(trouble if isinstance(trouble, int) else 404)
            return
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", stop - start)
        if etag := self.server.etag(file, stop - start):
            self.send_header("ETag", etag)
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        self.close_connection = trouble == "drop"
        if with_body:
            self.send_part(file, start, (start + stop) // 2 if trouble else stop)

    def send_part(self, file, start, stop):
        began = time.perf_counter()
        with open(file, "rb") as stream:
            stream.seek(start)
            for position in range(start, stop, 1 << 18):
                data = stream.read(min(1 << 18, stop - position))
                if rate := self.server.bytes_a_second:
                    time.sleep(max(0, began + (position + len(data) - start) / rate - time.perf_counter()))
                self.wfile.write(data)
                self.server.sent.append(len(data))


@contextlib.contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
