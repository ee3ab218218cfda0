"""The secrets in a URL: a password, or a query with a token or a signature."""

import re
from urllib.parse import quote, unquote

_WITH_QUERY = re.compile(r"(https?://)(?:([^/?]*)@)?([^?]*)\?(?![?-])(.*)", re.IGNORECASE | re.DOTALL)
_FOLDED = re.compile(r"(https?://)([^/]*);query=([^/@]*)@(.*)", re.IGNORECASE | re.DOTALL)
_HOST_ALONE = re.compile(r"(?!ram:|memory:|hf:)[^/]+//[^/]+")
_USER = re.compile(r"(?<=://)[^/\s]+@")
_QUERY = re.compile(r"(://[^\s?]+\?)(?![?-])[^\s'\"]*[^\s'\":,.]")


def as_path(url: str) -> str:
    """The query moves in front of the host, so that the URL ends like a path and its neighbours get the query too."""
    if match := _WITH_QUERY.fullmatch(url):
        url = f"{match[1]}{match[2] or ''};query={quote(match[4], safe='')}@{match[3]}"
    return url + "/" if _HOST_ALONE.fullmatch(url) else url  # or a suffix would make another host of it


def for_request(path: str) -> str:
    match = _FOLDED.fullmatch(path)
    return f"{match[1]}{match[2] and match[2] + '@'}{match[4]}?{unquote(match[3])}" if match else path


def redacted(text: str) -> str:
    return _QUERY.sub(r"\1***", _USER.sub("***@", text)) if "://" in text else text
