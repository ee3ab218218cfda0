"""The requests session for web addresses. It brings proxies, redirects, retries and Retry-After.

What is added here keeps signed addresses intact and out of urllib3's log, bounds every wait, and trusts the
system's certificates.
"""

import contextlib
import functools
import logging
import os
import re
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import requests
import urllib3

from sessinit.sources.remote import store

CONNECTIONS = 16
_LONGEST_PAUSE = 120  # in seconds, of those that Retry-After asks for
_IN_A_PATH = "%/:@!$&'()*+,;="  # what needs no escape there
_requesting = threading.local()

for _name in ("connectionpool", "connection", "util.retry"):  # each logs addresses with their queries
    logging.getLogger(f"urllib3.{_name}").addFilter(lambda record: not getattr(_requesting, "now", False))


def _is_timeout(error: object) -> bool:
    refused = isinstance(error, urllib3.exceptions.NewConnectionError)  # which urllib3 counts among its time-outs
    return isinstance(error, (TimeoutError, urllib3.exceptions.TimeoutError)) and not refused


class _Retry(urllib3.Retry):
    def is_exhausted(self) -> bool:
        timeouts = sum(_is_timeout(getattr(past.error, "original_error", past.error)) for past in self.history)
        return timeouts > 1 or super().is_exhausted()

    def parse_retry_after(self, retry_after: str) -> float:
        try:
            seconds = super().parse_retry_after(retry_after)
        except urllib3.exceptions.InvalidHeader:
            return 1
        if seconds > _LONGEST_PAUSE:
            raise store.Final(f"the server asks to wait for {seconds:,.0f} s")
        return seconds


class _Connection:
    sock: socket.socket

    def putrequest(self, method: str, url: str, **options: Any) -> None:
        """urllib3 has rewritten `url`, as from %2f to %2F."""
        super().putrequest(method, _requesting.target, **options)  # type: ignore[misc]

    def getresponse(self) -> Any:
        """The time-out holds for all the headers together. A socket's own starts again with each byte."""
        is_late, connection = threading.Event(), self.sock

        def hang_up() -> None:
            is_late.set()
            with contextlib.suppress(OSError, AttributeError):
                connection.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(store.SILENT_SECONDS, hang_up)
        with contextlib.suppress(RuntimeError):  # no thread starts while Python shuts down
            timer.start()
        try:
            return super().getresponse()  # type: ignore[misc]
        finally:
            timer.cancel()
            if is_late.is_set():
                raise store.silence()


@functools.cache
def _adapted(connection_class: type) -> type:
    return type(connection_class.__name__, (_Connection, connection_class), {})


@functools.cache
def _default_trust() -> ssl.SSLContext:
    """requests alone trusts only certifi's authorities, and a company's own is among the system's."""
    context = urllib3.util.create_urllib3_context()
    context.load_default_certs()
    context.load_verify_locations(requests.certs.where())
    return context


class _Adapter(requests.adapters.HTTPAdapter):
    def get_connection_with_tls_context(self, *arguments: Any, **keywords: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **keywords)
        pool.ConnectionCls = _adapted(type(pool).ConnectionCls)
        return pool

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, options = super().build_connection_pool_key_attributes(request, verify, cert)
        if verify is True and host["scheme"] == "https":  # REQUESTS_CA_BUNDLE names no bundle
            options["ssl_context"] = _default_trust()
        return host, options

    def request_url(self, request: Any, proxies: Any) -> str:
        _requesting.target = super().request_url(request, proxies)
        return _requesting.target


class _Session(requests.Session):
    """requests turns escapes such as %7E into their characters, which would break a signature."""

    def prepare_request(self, request: Any) -> Any:
        return _as_written(super().prepare_request(request), request.url)

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:  # called for each redirect
        super().rebuild_auth(prepared_request, response)
        _as_written(prepared_request, urljoin(response.url, self.get_redirect_target(response)))


def _as_written(prepared: Any, url: str) -> Any:
    written = urlsplit(url)
    path, query = _escaped(written.path or "/", _IN_A_PATH), _escaped(written.query, _IN_A_PATH + "?[]")
    prepared.url = urlsplit(prepared.url)._replace(path=path, query=query).geturl()
    return prepared


def _escaped(text: str, safe: str) -> str:
    return quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text), safe)


@functools.cache
def _session(process: int) -> requests.Session:
    """A forked process must not share its parent's connections."""
    busy = (408, 429, 500, 502, 503, 504)
    retry = _Retry(store.TRIES - 1, other=0, status_forcelist=busy, backoff_factor=0.1, raise_on_status=False)
    session = _Session()
    session.headers["Accept-Encoding"] = "identity"
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(pool_maxsize=CONNECTIONS, max_retries=retry))
    return session


def _cause(error: BaseException) -> str:
    """The messages of requests and urllib3 quote the address, so this takes the error that lies beneath them."""
    while inner := error.__cause__ or error.__context__:
        if _is_timeout(error) or isinstance(error, store.Final):
            break
        error = inner
    if _is_timeout(error):
        return str(store.silence())
    if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
        return error.strerror or str(error)
    return f"the request failed with {type(error).__name__}"


def request(method: str, url: str, headers: Mapping[str, str] | None = None) -> requests.Response:
    """The answer, with its body yet to be read. The caller closes it."""
    _requesting.now = True
    try:
        return _session(os.getpid()).request(method, url, headers=headers, stream=True, timeout=store.SILENT_SECONDS)
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        cause = _cause(error)
    finally:
        _requesting.now = False
    raise store.Final(cause)  # out here, so that it has no context that holds the address


def body(response: requests.Response) -> Iterator[bytes]:
    try:
        yield from store.at_least_trickling(iter(lambda: response.raw.read1(1 << 18, decode_content=True), b""))
    except urllib3.exceptions.HTTPError as error:
        failure = store.silence() if _is_timeout(error) else OSError("the connection broke off")
    else:
        return
    raise failure
