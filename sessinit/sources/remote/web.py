"""Web servers as a store that can only be read."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import NoReturn
from urllib.parse import unquote, urljoin, urlsplit

from requests import Response

from sessinit.core import limits, urls
from sessinit.sources.remote import http_client
from sessinit.sources.remote.store import Changed, Final, Stat, retrying

_FIRST_BYTE = {"Range": "bytes=0-0"}


class Web:
    connections = http_client.CONNECTIONS

    def __init__(self) -> None:
        self._etags: dict[str, str] = {}  # the first that came with each file's bytes

    def stat(self, path: str) -> Stat | None:
        url = urls.for_request(path)
        with http_client.request("HEAD", url) as response:
            response.raw.drain_conn()  # there is no body, but only this keeps the connection for the next request
            if response.ok:
                return _described(response)
            if response.status_code in (408, 429, 502, 503, 504):
                _raise_for(response)
        # An address that was signed for GET refuses HEAD, and so do some servers.
        with http_client.request("GET", url, _FIRST_BYTE) as response:
            if response.status_code in (404, 410):
                return None
            if response.status_code == 416:
                return Stat(True, 0)
            return _described(_accepted(response))

    def names(self, folder: str) -> list[str]:
        """The links of the folder's index page that lead to what lies in it."""
        folder = folder.rstrip("/") + "/"
        status = self.stat(folder)
        if status is None or status.is_file:
            return []
        page, links = retrying(lambda: _links(folder))
        base, names = urlsplit(page), set()
        for link in (urlsplit(urljoin(page, link)) for link in links):
            parent, _, name = link.path.removesuffix("/").rpartition("/")
            if link.hostname == base.hostname and unquote(parent + "/") == unquote(base.path):
                names.add(urls.last_name(folder + name))
        return list(names - {"", ".", ".."})

    def has_ranges(self, path: str) -> bool:
        with _accepted(http_client.request("GET", urls.for_request(path), _FIRST_BYTE)) as response:
            if response.status_code == 206 and response.headers.get("Content-Length") == "1":
                response.raw.drain_conn()
            return response.status_code == 206

    def read(self, path: str, status: Stat, start: int, stop: int) -> Iterator[bytes]:
        with self._get(path, status, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            stated = re.match(r"bytes ([0-9]+)-", response.headers.get("Content-Range", ""))
            if (int(stated[1]) if stated else start if response.status_code == 206 else 0) != start:
                raise OSError("the server sent another range than was asked for")
            missing = stop - start
            for chunk in http_client.body(response):
                yield chunk[:missing]
                missing -= len(chunk)
                if missing < 0:  # it sends the whole file
                    return

    def stream(self, path: str, status: Stat) -> Iterator[bytes]:
        with self._get(path, status, {}) as response:
            yield from http_client.body(response)

    def _get(self, path: str, status: Stat, headers: dict[str, str]) -> Response:
        """An answer of the same version as `status` and the earlier answers, as far as the server says."""
        known = status.version if isinstance(status.version, dict) else {}
        if known.get("ETag", "").startswith('"'):  # If-Match never accepts a weak one
            headers = {**headers, "If-Match": known["ETag"]}
        response = _accepted(http_client.request("GET", urls.for_request(path), headers))
        if etag := response.headers.get("ETag"):
            known = {"ETag": self._etags.setdefault(path, etag), **known}
        pairs = [(value, response.headers.get(key, value)) for key, value in known.items()]
        is_other_size = status.size and _described(response).size not in (None, status.size)
        if is_other_size or any(old.removeprefix("W/") != new.removeprefix("W/") for old, new in pairs):
            response.close()
            raise Changed
        return response

    def _read_only(self, *_: str) -> NoReturn:
        raise Final("a web address can only be read")

    create = make_folder = replace = remove = _read_only


def _raise_for(response: Response) -> NoReturn:
    response.close()
    if response.status_code == 412:
        raise Changed
    kind = PermissionError if response.status_code in (401, 403) else Final
    raise kind(f"the server answers {response.status_code} {response.reason}".rstrip())


def _accepted(response: Response) -> Response:
    return response if response.ok else _raise_for(response)


def _described(response: Response) -> Stat:
    headers = response.headers
    if headers.get("Content-Type", "").startswith("text/html") and urlsplit(response.url).path.endswith("/"):
        return Stat(False)
    is_part = response.status_code == 206
    size = headers.get("Content-Range", "").rpartition("/")[2] if is_part else headers.get("Content-Length", "")
    is_known = size.isdecimal() and int(size) > 0 and headers.get("Content-Encoding", "identity") == "identity"
    version = next(({key: headers[key]} for key in ("ETag", "Last-Modified") if key in headers), None)
    return Stat(True, int(size) if is_known else None, version)


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for key, value in attrs if (tag, key) == ("a", "href") and value]


def _links(folder: str) -> tuple[str, list[str]]:
    """The address that the page came from, and its links."""
    page, parser = bytearray(), _LinkParser()
    with _accepted(http_client.request("GET", urls.for_request(folder))) as response:
        for chunk in http_client.body(response):
            page += chunk
            limits.require(folder, "size in bytes", len(page), limits.HEADER_BYTES)
    parser.feed(page.decode(errors="replace"))
    return response.url, parser.found
