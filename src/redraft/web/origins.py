"""Tells a request that another web site has made a browser send."""

from __future__ import annotations

from typing import Protocol
from urllib.parse import urlsplit


class Headers(Protocol):
    """A request's headers, whatever their case."""

    def get(self, name: str, /) -> str | None:
        """The value of a header, if it is there."""


def is_from_another_site(headers: Headers) -> bool:
    """Whether the browser says so. Other clients send neither of the two headers."""
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site:
        return site not in ("same-origin", "none")
    if origin:
        return url_part(origin, "netloc") != headers.get("host")
    return False


def url_part(url: str, name: str) -> str:
    """A part of a URL, such as its `hostname`. It is empty if the URL is not valid."""
    try:
        return getattr(urlsplit(url), name) or ""
    except ValueError:
        return ""
