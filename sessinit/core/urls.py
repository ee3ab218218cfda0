"""The secrets in a URL: a password, or a query with a token or a signature.

`as_path` parses an address once, and puts its secrets between "://" and "@" with no space or slash among them. So
`redacted` can take them out of any text that quotes the path, whatever characters they had.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_LOCAL = ("ram://", "memory://", "hf://")
_QUERY_MARK = ";query="
# urlsplit would end the host at a slash in a password. Here a colon that no port follows starts a password.
_ADDRESS = re.compile(
    r"(?P<scheme>[^:/]+://)(?:(?P<user>[^/?#]*|[^/?#:@\[]*:(?![0-9]*(?:[/?#]|$))[^@]*)@)?(?P<place>.*)", re.DOTALL
)
_QUERY_START = re.compile(r"\?(?![?-])")  # a V1 checkpoint is called model-?????-of-00002
_SECRETS = re.compile(r"(?<=://)[^/\s]+@")
_FOREIGN_QUERY = re.compile(r"(://[^\s?]+\?)(?![?-])\S*[^\s'\":,.]")  # in an address that another library quotes


class _Address(NamedTuple):
    scheme: str
    user: str
    place: str
    query: str


def is_web(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def _parsed(url: str) -> _Address:
    found = _ADDRESS.fullmatch(url)
    if not found or url.startswith(_LOCAL):
        return _Address("", "", url, "")
    user, _, query = (found["user"] or "").partition(_QUERY_MARK)
    place, query = found["place"], unquote(query)
    if is_web(url) and not query:
        place, query, *_ = *_QUERY_START.split(place, maxsplit=1), ""
    return _Address(found["scheme"], user, place, query)


def as_path(url: str) -> str:
    """The query moves in front of the host, so that the URL ends like a path and its neighbours get the query too."""
    scheme, user, place, query = _parsed(url)
    secrets = re.sub(r"[\s/?#]", lambda found: quote(found[0], safe=""), user)
    if query:
        secrets += _QUERY_MARK + quote(query, safe="")
    if scheme and place and "/" not in place:
        place += "/"  # or a suffix would make another host of it
    return f"{scheme}{secrets and secrets + '@'}{place}"


def for_request(path: str) -> str:
    scheme, user, place, query = _parsed(path)
    # A web client would take brackets for an IPv6 host's, and fsspec takes a password as it is written.
    user = user.replace("[", "%5B").replace("]", "%5D") if is_web(path) else user.replace("%20", " ")
    return f"{scheme}{user and user + '@'}{place}{query and '?' + query}"


def with_name(folder: str, name: str) -> str:
    """A name is literal, and a web address is not. An escaped slash stays escaped, here and in `last_name`."""
    if is_web(folder):
        name = re.sub(r"[?#]|%(?!2[Ff])", lambda found: quote(found[0]), name)
    return f"{folder}/{name}"


def last_name(path: str) -> str:
    name = path.rpartition("/")[2]
    return unquote(re.sub(r"%(?=2[Ff])", "%25", name)) if is_web(path) else name


def without_secrets_of(path: str, text: str) -> str:
    """Another library's text about the path, which may quote its password or its query apart from the address."""
    _, user, _, query = _parsed(path)
    password = user.partition(":")[2]
    for secret in filter(None, (query, unquote(query), password, unquote(password))):
        text = text.replace(secret, "***")
    return text


def redacted(text: str) -> str:
    return _FOREIGN_QUERY.sub(r"\1***", _SECRETS.sub("***@", text)) if "://" in text else text
